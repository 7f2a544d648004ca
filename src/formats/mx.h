// The OCP microscaling formats: each 32 elements of a row share an E8M0 scale, a power of two.
// MXFP4 has two E2M1 nibbles to a byte, the even element low, and MXFP8 has E4M3 bytes.
#pragma once

#include "formats/floating.h"
#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

template <class Float>
struct Microscaled : Floating<Float> {
  static constexpr int kBlock = 32;
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::e8m0;

  static constexpr Format describe(std::string_view name, DType data_dtype) {
    return {.name = name,
            .data_dtype = data_dtype,
            .block_size = kBlock,
            .type_size = kBlock * Floating<Float>::kCodeBits / 8,
            .scale_dtype = DType::uint8,
            .default_block = {1, kBlock},
            .has_fixed_block = true};
  }
};

struct Mxfp4 : Microscaled<E2m1> {
  static constexpr Format kFormat = describe("mxfp4", DType::uint8);
};

struct Mxfp8 : Microscaled<E4m3> {
  static constexpr Format kFormat = describe("mxfp8", DType::float8_e4m3fn);
};

}  // namespace tightbit
