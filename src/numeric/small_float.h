// One description of a small float, and the conversions that follow from it.
#pragma once

#include "base/bits.h"

namespace tightbit {

/// Which codes are not numbers.
enum class Specials : uint8_t {
  none,               ///< Every code is a number. A NaN is encoded as zero.
  ieee,               ///< The top exponent holds the infinities and NaNs.
  nan_all_ones,       ///< "fn": the largest magnitude is NaN, and there is no infinity.
  nan_negative_zero,  ///< "fnuz": the code of -0 is NaN, and there is no infinity.
};

/// Sign, exponent and mantissa, from the high bit down, with subnormals. The conversions have no
/// branches, so loops over them vectorize, and they never form an fp32 subnormal.
template <int ExponentBits, int MantissaBits, int Bias, Specials Kind>
struct SmallFloat {
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = Bias;
  static constexpr Specials kSpecials = Kind;

  static constexpr int kMagnitudeBits = ExponentBits + MantissaBits;
  static constexpr uint32_t kSignBit = 1U << kMagnitudeBits;
  static constexpr uint32_t kMagnitudeMask = kSignBit - 1;
  static constexpr uint32_t kMinNormalCode = 1U << MantissaBits;
  static constexpr uint32_t kNanCode = Kind == Specials::none                ? 0
                                       : Kind == Specials::nan_negative_zero ? kSignBit
                                                                             : kMagnitudeMask;
  static constexpr uint32_t kMaxCode =
      kMagnitudeMask - (Kind == Specials::ieee ? kMinNormalCode : Kind == Specials::nan_all_ones);

  /// A normal code, shifted up by kDroppedBits and added to kRebias, is its value's fp32 bits.
  static constexpr int kDroppedBits = kFloatMantissaBits - MantissaBits;
  static constexpr uint32_t kRebias = uint32_t{kFloatBias - Bias} << kFloatMantissaBits;
  static constexpr uint32_t kMinNormalBits = (kMinNormalCode << kDroppedBits) + kRebias;
  static constexpr uint32_t kMaxBits = (kMaxCode << kDroppedBits) + kRebias;

  static constexpr float kMinSubnormal = power_of_two(1 - Bias - MantissaBits);
  static constexpr float kMax = static_cast<float>(kMinNormalCode + kMaxCode % kMinNormalCode) *
                                power_of_two(int{kMaxCode >> MantissaBits} - Bias - MantissaBits);
  /// fp32 values from here up to twice this are kMinSubnormal apart.
  static constexpr float kSubnormalRounder = kMinSubnormal * power_of_two(kFloatMantissaBits);

  /// Nearest, ties to even. Anything above kMax, infinity included, gives kMax.
  TB_HD static uint32_t encode(float value) { return round<kMaxBits>(value); }

  /// Nearest, ties to even, overflowing to infinity.
  TB_HD static uint32_t encode_overflowing(float value)
    requires(Kind == Specials::ieee)
  {
    return round<kMaxBits + (1U << kDroppedBits)>(value);
  }

  TB_HD static constexpr float decode(uint32_t code) {
    const uint32_t magnitude = code & kMagnitudeMask;
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * kMinSubnormal;
    uint32_t bits = (magnitude << kDroppedBits) + kRebias;
    bits = magnitude < kMinNormalCode ? bits_of(subnormal) : bits;
    if constexpr (Kind == Specials::nan_negative_zero) {
      bits = code == kNanCode ? kFloatNanBits : bits;
    } else {
      bits = magnitude > kMaxCode ? kFloatNanBits : bits;
    }
    if constexpr (Kind == Specials::ieee) {
      bits = magnitude == kMaxCode + 1 ? kFloatInfinityBits : bits;
    }
    return float_of(bits | (code & kSignBit) << (31 - kMagnitudeBits));
  }

 private:
  template <uint32_t LimitBits>
  TB_HD static uint32_t round(float value) {
    const uint32_t bits = min_of(magnitude_bits(value), LimitBits);
    const uint32_t odd = (bits >> kDroppedBits) & 1U;
    const uint32_t normal = (bits - kRebias + (1U << (kDroppedBits - 1)) - 1 + odd) >> kDroppedBits;
    const uint32_t subnormal =
        bits_of(float_of(bits) + kSubnormalRounder) - bits_of(kSubnormalRounder);
    const uint32_t magnitude = bits < kMinNormalBits ? subnormal : normal;
    uint32_t sign = (bits_of(value) >> (31 - kMagnitudeBits)) & kSignBit;
    if constexpr (Kind == Specials::nan_negative_zero) sign = magnitude == 0 ? 0 : sign;
    return is_nan(value) ? kNanCode : sign | magnitude;
  }
};

using E2m1 = SmallFloat<2, 1, 1, Specials::none>;
using E4m3 = SmallFloat<4, 3, 7, Specials::nan_all_ones>;
using E4m3Fnuz = SmallFloat<4, 3, 8, Specials::nan_negative_zero>;
using E5m2 = SmallFloat<5, 2, 15, Specials::ieee>;
using E5m2Fnuz = SmallFloat<5, 2, 16, Specials::nan_negative_zero>;

}  // namespace tightbit
