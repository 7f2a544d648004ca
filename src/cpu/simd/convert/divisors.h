// Dividing 16-bit floats by a scale with two multiplications, which take a quarter of the time.
//
// The reciprocal is kept as the sum of two floats. Of all 2^33 pairs of a value's and a scale's
// significands, only 28 then miss the correctly rounded quotient, each by its last bit. That moves
// a code only if one of the two results is a tie, which happens for one significand of the scale:
// all ones. Such scales are refused.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace tightbit::cpu {

/// With a scale within this factor of one, and a value below it, nothing overflows, and only what
/// becomes zero anyway underflows.
inline constexpr float kDivisorReach = 0x1p60F;

TB_INLINE bool suits_divisor(float scale) {
  return (scale > 1.0F / kDivisorReach) & (scale < kDivisorReach) &
         (~bits_of(scale) << (32 - kFloatMantissaBits) != 0);
}

template <class Isa>
struct Divisor {
  using Floats = typename Isa::Floats;

  TB_INLINE static Divisor of(Floats scales) {
    const Floats high = 1.0F / scales;
    return {high, Isa::fma(-scales, high, splat<Floats>(1.0F)) * high};
  }

  [[nodiscard]] TB_INLINE Floats divide(Floats values) const {
    return Isa::fma(values, high, values * low);
  }

  Floats high;
  Floats low;
};

/// Those of a row segment's blocks.
template <class Isa>
class Divisors {
  using Floats = typename Isa::Floats;

 public:
  TB_INLINE Divisors(const Scalings& scalings, int64_t blocks) {
    for (int64_t i = 0; i < blocks; i += Isa::kLanes) {
      const auto [high, low] = Divisor<Isa>::of(load<Floats>(scalings.scales + i));
      store(highs_ + i, high);
      store(lows_ + i, low);
    }
  }

  TB_INLINE Divisor<Isa> operator[](int64_t block) const {
    return {splat<Floats>(highs_[block]), splat<Floats>(lows_[block])};
  }

  /// This block's in the first half of each vector, and the next one's in the second.
  [[nodiscard]] TB_INLINE Divisor<Isa> halves(int64_t block) const {
    return {as<Floats>(Isa::load_to_halves(highs_ + block)),
            as<Floats>(Isa::load_to_halves(lows_ + block))};
  }

 private:
  float highs_[kMaxBlocks];
  float lows_[kMaxBlocks];
};

}  // namespace tightbit::cpu
