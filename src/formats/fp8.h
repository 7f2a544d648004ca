// The four FP8 formats: one small float to a byte, row-major, under fp32 scales.
#pragma once

#include "numeric/small_float.h"
#include "tightbit/format.h"

namespace tightbit {

template <class Float>
struct Fp8 {
  using Element = Float;
  static constexpr float kTop = Element::kMax;
  static constexpr bool kIsInteger = false;

  TB_HD static uint8_t encode(float quotient, int32_t /*zero_point*/) {
    return static_cast<uint8_t>(Element::encode(quotient));
  }
  TB_HD static float decode(const uint8_t* unit, int /*index*/) { return Element::decode(*unit); }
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
