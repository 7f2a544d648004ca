// INT8: one signed byte to a value, row-major, under fp32 scales and optional int32 zero points.
#pragma once

#include "formats/integer.h"
#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

struct Int8 : Integer<8, 0> {
  static constexpr Format kFormat{
      .name = "int8", .data_dtype = DType::int8, .zero_point_dtype = DType::int32};
  static constexpr float kQMax = 127.0F;
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::float32;
};

}  // namespace tightbit
