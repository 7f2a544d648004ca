// NVFP4: two E2M1 nibbles to a byte, the even element low. Each 16 of a row share an E4M3 scale,
// and a float32 global scale brings those into their range.
#pragma once

#include "formats/floating.h"
#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

struct Nvfp4 : Floating<E2m1> {
  static constexpr Format kFormat{.name = "nvfp4",
                                  .data_dtype = DType::uint8,
                                  .block_size = 16,
                                  .type_size = 8,
                                  .scale_dtype = DType::uint8,
                                  .default_block = {1, 16},
                                  .has_fixed_block = true,
                                  .has_global_scale = true};
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::e4m3;
};

}  // namespace tightbit
