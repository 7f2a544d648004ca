// The arithmetic of the fused ops. Every step is correctly rounded and in a fixed order, so
// every back end gives the same bits.
#pragma once

#include "base/bits.h"

namespace tightbit {

/// The operations that `sigmoid` is made of. A back end may have its own, with the same results.
struct ScalarMath {
  using Value = float;

  TB_HD static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
  /// What it makes of a NaN does not matter.
  TB_HD static float least(float a, float b) { return min_of(a, b); }
  /// Only its results from 1 up to 2^126 matter.
  TB_HD static float reciprocal(float value) { return 1.0F / value; }
  /// The float whose exponent field is the low bits of `value`.
  TB_HD static float low_bits_as_exponent(float value) {
    return float_of(bits_of(value) << kFloatMantissaBits);
  }
};

/// 1 / (1 + exp(-gate)), to within 2^-20 of itself. It is zero below -87, and anything for a NaN.
TB_CALLS_EITHER_SIDE
template <class Math, class Value = typename Math::Value>
TB_HD Value sigmoid(Value gate) {
  // Within this, the exponential and its reciprocal are both normal numbers.
  constexpr float kLimit = 87.0F;
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2 = 0.693147181F;
  // Adding this leaves the nearest integer in the low bits, as a biased exponent.
  constexpr float kRounder = 0x1.8p23F + kFloatBias;
  const Value zero{};

  // exp(power) = 2^whole * exp(rest), the last by a minimax polynomial within ln(2) / 2 of zero.
  const Value power = -Math::least(gate, kLimit - zero);
  const Value whole = Math::fma(power, kLog2E - zero, kRounder - zero);
  const Value rest = Math::fma(whole - kRounder, -kLn2 - zero, power);
  Value series = Math::fma(0.008290307F - zero, rest, 0.041897975F - zero);
  series = Math::fma(series, rest, 0.16667637F - zero);
  series = Math::fma(series, rest, 0.4999915F - zero);
  series = Math::fma(series, rest, 0.9999997F - zero);
  series = Math::fma(series, rest, 1.0F - zero);
  const Value result =
      Math::reciprocal(Math::fma(series, Math::low_bits_as_exponent(whole), 1.0F - zero));
  return gate < -kLimit ? zero : result;
}

TB_CALLS_EITHER_SIDE
template <class Math, class Value = typename Math::Value>
TB_HD Value silu(Value gate) {
  return gate * sigmoid<Math>(gate);
}

/// The order in which a row's squares are summed, as if zeros followed its end.
///
/// A block has kLeaves leaves. Leaf c takes the block's columns c, c + kLeaves and so on, by fused
/// multiply-adds in that order. The leaves of a row segment are then added as a balanced tree,
/// neighbours first, and the segments one after another.
namespace squares {

inline constexpr int kLeaves = 32;
inline constexpr int kLeafValues = 4;
inline constexpr int kBlock = kLeaves * kLeafValues;
inline constexpr int kSegment = 1 << 15;

}  // namespace squares

/// What a row is multiplied by to normalize it.
struct InverseRms {
  float per_column = 0.0F;
  float epsilon = 0.0F;

  static constexpr float kShrink = 0x1p-80F;

  /// `sum_squares(shrink)` sums the squares of the row's values times `shrink`, which is one unless
  /// that has overflowed. The factor is NaN for a row that is not finite, and finite for a row of
  /// zeros under an epsilon of zero.
  TB_CALLS_EITHER_SIDE
  template <class SumSquares>
  [[nodiscard]] TB_HD float factor(const SumSquares& sum_squares) const {
    constexpr float kLeastMean = 0x1p-126F;
    float shrink = 1.0F;
    float sum = sum_squares(1.0F);
    if (!is_finite(sum)) {
      shrink = kShrink;
      sum = sum_squares(kShrink);
    }
    const float mean = sum * per_column + epsilon * shrink * shrink;
    return is_finite(sum) ? 1.0F / __builtin_sqrtf(max_of(mean, kLeastMean)) * shrink
                          : float_of(kFloatNanBits);
  }
};

}  // namespace tightbit
