// What the formats with small float elements share.
#pragma once

#include "numeric/small_float.h"

namespace tightbit {

template <class Float>
struct Floating {
  using Element = Float;
  static constexpr int kCodeBits = Element::kMagnitudeBits + 1;
  static constexpr float kQMax = Element::kMax;
  static constexpr bool kIsInteger = false;

  TB_HD static uint8_t encode(float quotient, int32_t /*zero_point*/) {
    return static_cast<uint8_t>(Element::encode(quotient));
  }
  TB_HD static float decode(uint8_t code) { return Element::decode(code); }
};

}  // namespace tightbit
