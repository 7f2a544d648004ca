// What the integer formats share.
#pragma once

#include <cmath>

#include "base/bits.h"

namespace tightbit {

/// Signed codes of `Bits` bits, stored with `Origin` added.
template <int Bits, int Origin>
struct Integer {
  static constexpr int kCodeBits = Bits;
  static constexpr bool kIsInteger = true;
  static constexpr int32_t kMinCode = -(1 << (Bits - 1));
  static constexpr int32_t kMaxCode = -kMinCode - 1;

  /// A NaN gets the code of zero.
  TB_HD static uint8_t encode(float quotient, int32_t zero_point) {
    // Beyond this, no int32 zero point can bring the sum back into range.
    constexpr float kFar = 0x1p33F;
    const float rounded = is_nan(quotient) ? 0.0F : ::rintf(clamped(quotient, -kFar, kFar));
    const int64_t code = static_cast<int64_t>(rounded) + zero_point;
    return static_cast<uint8_t>(clamped<int64_t>(code, kMinCode, kMaxCode) + Origin);
  }
  TB_HD static float decode(uint8_t code) {
    return static_cast<float>(static_cast<int8_t>(code) - Origin);
  }
};

}  // namespace tightbit
