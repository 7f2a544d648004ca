// The four FP8 formats: one small float to a byte, row-major, under fp32 scales.
#pragma once

#include "formats/floating.h"
#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

template <class Float>
struct Fp8 : Floating<Float> {
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::float32;
};

struct Fp8E4m3 : Fp8<E4m3> {
  static constexpr Format kFormat{.name = "fp8_e4m3", .data_dtype = DType::float8_e4m3fn};
};

struct Fp8E4m3Fnuz : Fp8<E4m3Fnuz> {
  static constexpr Format kFormat{.name = "fp8_e4m3fnuz", .data_dtype = DType::float8_e4m3fnuz};
};

struct Fp8E5m2 : Fp8<E5m2> {
  static constexpr Format kFormat{.name = "fp8_e5m2", .data_dtype = DType::float8_e5m2};
};

struct Fp8E5m2Fnuz : Fp8<E5m2Fnuz> {
  static constexpr Format kFormat{.name = "fp8_e5m2fnuz", .data_dtype = DType::float8_e5m2fnuz};
};

}  // namespace tightbit
