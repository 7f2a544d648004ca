// INT8: one signed byte to a value, row-major, under fp32 scales and optional int32 zero points.
#pragma once

#include <cmath>

#include "base/bits.h"
#include "tightbit/format.h"

namespace tightbit {

struct Int8 {
  static constexpr Format kFormat{
      .name = "int8", .data_dtype = DType::int8, .zero_point_dtype = DType::int32};
  static constexpr float kTop = 127.0F;
  static constexpr bool kIsInteger = true;
  static constexpr int32_t kMinCode = -128;
  static constexpr int32_t kMaxCode = 127;

  /// A NaN gets the code of zero.
  TB_HD static uint8_t encode(float quotient, int32_t zero_point) {
    // Beyond this, no int32 zero point can bring the sum back into range.
    constexpr float kFar = 0x1p33F;
    const float rounded = is_nan(quotient) ? 0.0F : ::rintf(clamped(quotient, -kFar, kFar));
    const int64_t code = static_cast<int64_t>(rounded) + zero_point;
    return static_cast<uint8_t>(clamped<int64_t>(code, kMinCode, kMaxCode));
  }
  TB_HD static float decode(const uint8_t* unit, int /*index*/) {
    return static_cast<float>(static_cast<int8_t>(*unit));
  }
};

}  // namespace tightbit
