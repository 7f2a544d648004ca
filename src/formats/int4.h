// INT4: two unsigned nibbles to a byte, the even element low, under 16-bit scales (or given float32
// ones) and optional uint8 zero points. Without a zero point, a nibble of 8 is zero.
//
// Inside the library both codes and zero points count from that 8, as INT8's count from 0.
#pragma once

#include "formats/integer.h"
#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

struct Int4 : Integer<4, kNibbleOrigin> {
  static constexpr Format kFormat{.name = "int4",
                                  .data_dtype = DType::uint8,
                                  .block_size = 2,
                                  .scale_dtype = DType::bfloat16,
                                  .other_scale_dtype = DType::float16,
                                  .zero_point_dtype = DType::uint8,
                                  .default_block = {1, 128}};
  static constexpr float kQMax = 7.5F;
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::bfloat16;
};

}  // namespace tightbit
