// Encoding 16-bit floats, where the processor narrows lanes with saturation. Only the division and
// the rounding take a lane for each value: the rest is done on words, and then on bytes.
#pragma once

#include "cpu/simd/codecs.h"
#include "cpu/simd/convert/divisors.h"

namespace tightbit::cpu {

/// The floats that `pack_words` takes as its first or second operand, to keep these words' order.
template <class Isa, class T>
TB_INLINE typename Isa::Floats widen_for_packing(typename Isa::Shorts values, int operand) {
  if constexpr (T::kDType == DType::float16) {
    return Isa::widen_fp16(Isa::words_for_packing(values, operand));
  } else {
    return as<typename Isa::Floats>(Isa::raise_for_packing(values, operand));
  }
}

/// Each encoder makes a word of each value, and then a code of each word. That is right for the
/// scalings that it `takes`, and if in the end it has not `failed`.
template <class Isa, class F, class T>
class IntegerEncoder {
 public:
  using Shorts = typename Isa::Shorts;
  using Chars = typename Isa::Chars;
  static constexpr bool kNeedsOnlyDivisor = false;

  /// No such zero point brings a saturated word back among the codes.
  TB_INLINE static bool takes(Scaling scaling) {
    return suits_divisor(scaling.scale) & (scaling.zero_point > INT16_MIN / 2) &
           (scaling.zero_point < INT16_MAX / 2);
  }

  TB_INLINE Shorts words(Shorts values, Scaling scaling, Divisor<Isa> divisor) {
    const Shorts rounded =
        Isa::pack_words(Isa::round_to_ints(divisor.divide(widen_for_packing<Isa, T>(values, 0))),
                        Isa::round_to_ints(divisor.divide(widen_for_packing<Isa, T>(values, 1))));
    least_ = min_of(least_, rounded);
    return Isa::add_saturating(rounded, splat<Shorts>(static_cast<int16_t>(scaling.zero_point)));
  }

  TB_INLINE static Chars codes(Chars bytes, Chars /*signs*/) {
    if constexpr (F::kCodeBits == 8) return bytes;
    return clamped(bytes, splat<Chars>(int8_t{F::kMinCode}), splat<Chars>(int8_t{F::kMaxCode})) +
           int8_t{kNibbleOrigin};
  }

  /// A NaN, or a quotient of either sign that is beyond int32, has become the least word.
  [[nodiscard]] TB_INLINE bool failed() const {
    return Isa::any_top_bit(as<typename Isa::Uchars>(least_ == INT16_MIN));
  }

 private:
  Shorts least_{};
};

template <class Isa, class F, class T>
class FloatEncoder {
 public:
  using Element = typename F::Element;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;
  using Chars = typename Isa::Chars;
  static constexpr bool kNeedsOnlyDivisor = true;

  /// Under such a scale, a quotient has its value's sign.
  TB_INLINE static bool takes(Scaling scaling) { return suits_divisor(scaling.scale); }

  TB_INLINE Shorts magnitudes_of(Shorts values) {
    const Shorts magnitudes = values & INT16_MAX;
    largest_ = max_of(largest_, magnitudes);
    return magnitudes;
  }

  TB_INLINE Shorts words(Shorts values, Scaling /*scaling*/, Divisor<Isa> divisor) {
    return words(magnitudes_of(values), divisor);
  }

  TB_INLINE static Shorts words(Shorts magnitudes, Divisor<Isa> divisor) {
    return Isa::pack_words(
               shifted_codes(divisor.divide(widen_for_packing<Isa, T>(magnitudes, 0))),
               shifted_codes(divisor.divide(widen_for_packing<Isa, T>(magnitudes, 1)))) >>
           kShift;
  }

  TB_INLINE static Chars codes(Chars bytes, Chars signs) {
    constexpr auto kSign = static_cast<int8_t>(Element::kSignBit);
    if constexpr (F::kCodeBits == 4) signs = signs < 0;
    if constexpr (Element::kSpecials == Specials::nan_negative_zero) signs &= bytes > 0;
    return min_of(bytes, splat<Chars>(int8_t{Element::kMaxCode})) | (signs & kSign);
  }

  [[nodiscard]] TB_INLINE bool failed() const {
    const auto most = static_cast<int16_t>(T::narrow(min_of(kDivisorReach, T::kMax)));
    return Isa::any_top_bit(as<typename Isa::Uchars>(largest_ > most));
  }

 private:
  /// How far a float's exponent, in its high word, is above a code's.
  static constexpr int kShift = Element::kDroppedBits - 16;

  /// Rounds as `Rounding` does, but does not saturate. The sum has the code's exponent in its high
  /// word and the significand in its low one, so one dot product joins them. The rounder's own low
  /// word takes out the exponent's bias, which is even, and so changes no tie.
  TB_INLINE static Ints shifted_codes(Floats quotients) {
    constexpr uint32_t kRaise = Element::kDroppedBits << kFloatMantissaBits;
    constexpr uint32_t kBias = (Element::kMinNormalBits + kRaise) >> Element::kDroppedBits;
    const float factor = float_of(bits_of(1.0F) + kRaise + (0x10000 - kBias));
    const Ints binade = max_of(as<Ints>(quotients) & int32_t{kFloatInfinityBits},
                               splat<Ints>(int32_t{Element::kMinNormalBits}));
    const Floats sum = Isa::fma(as<Floats>(binade), splat<Floats>(factor), quotients);
    return Isa::word_products(as<Ints>(sum), splat<Ints>(1 << 16 | 1 << kShift));
  }

  Shorts largest_{};
};

/// bf16 to E2M1 under a power of two, where dividing is subtracting bits. The boundaries between
/// codes are multiples of a quarter of a binade, so a word is the number of quarters from 0.25 up.
template <class Isa>
class QuarterEncoder {
 public:
  using Shorts = typename Isa::Shorts;
  using Chars = typename Isa::Chars;
  using Bytes = typename Isa::Uchars;
  static constexpr bool kNeedsOnlyDivisor = false;

  /// The scale must make zero of every subnormal.
  TB_INLINE static bool takes(Scaling scaling) {
    return (bits_of(scaling.scale) << (32 - kFloatMantissaBits) == 0) &
           (scaling.scale >= 0x1p-120F) & is_finite(scaling.scale);
  }

  TB_INLINE Shorts words(Shorts values, Scaling scaling, Divisor<Isa> /*divisor*/) {
    const Shorts magnitudes = values & INT16_MAX;
    largest_ = max_of(largest_, magnitudes);
    const auto scale = as<typename Isa::Ints>(splat<typename Isa::Floats>(scaling.scale));
    // A tie goes to the code below, unless that is odd. The top mantissa bit is set only then.
    const Shorts origin = as<Shorts>(Isa::repeat_word(scale, 1)) - ((2 << kBf16MantissaBits) - 1);
    const Shorts odd = values >> (kBf16MantissaBits - 1) & 1;
    return (magnitudes - origin + odd) >> (kBf16MantissaBits - 2);
  }

  TB_INLINE static Chars codes(Chars quarters, Chars signs) {
    static constexpr uint8_t kCodes[kNibbles] = {1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 5, 6};
    constexpr int8_t kQuartersToFive = 17;
    const auto below_five =
        Isa::look_up(kCodes, as<Bytes>(min_of(quarters, splat<Chars>(int8_t{kNibbles - 1}))));
    return (as<Chars>(below_five) - (quarters >= kQuartersToFive)) |
           ((signs < 0) & int8_t{E2m1::kSignBit});
  }

  [[nodiscard]] TB_INLINE bool failed() const {
    return Isa::any_top_bit(as<Bytes>(largest_ >= int16_t{kFloatInfinityBits >> 16}));
  }

 private:
  Shorts largest_{};
};

/// Encodes a row segment's first blocks, two vectors of words at a time, and returns their number.
/// That is zero if the blocks do not suit, or if a scale or a value needs more care than this
/// takes.
template <class Isa, class F, class Encoder>
TB_INLINE int64_t encode_with(Encoder encoder, const uint16_t* x, RowSegment segment,
                              const Scalings& scalings, uint8_t* codes) {
  using Shorts = typename Isa::Shorts;
  constexpr int kWords = 2 * Isa::kLanes;
  const auto scaling = [&](int64_t i) TB_INLINE_LAMBDA {
    return Scaling{scalings.scales[i], scalings.zero_points[i]};
  };
  const int64_t block = min_of(segment.block, segment.count);
  constexpr bool kTakesHalves = kHasHalfBlocks<Isa> && Encoder::kNeedsOnlyDivisor;
  const bool is_short = block == kWords || (kTakesHalves && block == kWords / 2);
  if (!is_short && block % (2 * kWords) != 0) return 0;
  const int64_t blocks = (segment.count - (is_short ? segment.count % (2 * kWords) : 0)) / block;
  int refused = 0;
  for (int64_t i = 0; i < blocks; ++i) refused |= !encoder.takes(scaling(i));
  if (refused != 0) return 0;

  const Divisors<Isa> divisors(scalings, blocks);
  const auto words_of = [&](int64_t i) TB_INLINE_LAMBDA {
    return [&encoder, own = scaling(i), divisor = divisors[i]](Shorts values)
               TB_INLINE_LAMBDA { return encoder.words(values, own, divisor); };
  };
  const auto step = [&](const auto& first, const auto& second) TB_INLINE_LAMBDA {
    TB_UNROLL
    for (int line = 0; line < 2 * Isa::kBytes; line += kLineBytes)
      prefetch_far(x, segment.lookahead + line);
    const auto a = load<Shorts>(x);
    const auto b = load<Shorts>(x + kWords);
    const auto bytes = Isa::pack_bytes(first(a), second(b));
    Isa::template store_packed<F::kCodeBits>(codes, encoder.codes(bytes, Isa::pack_bytes(a, b)),
                                             segment.streams);
    x += 2 * kWords;
    codes += 2 * kWords / kCodesInByte<F>;
  };
  if (block == kWords) {
    for (int64_t i = 0; i < blocks; i += 2) step(words_of(i), words_of(i + 1));
  } else if (is_short) {
    if constexpr (kTakesHalves) {
      const auto words_of_two = [&](int64_t i) TB_INLINE_LAMBDA {
        return [&encoder, divisor = divisors.halves(i)](Shorts values)
                   TB_INLINE_LAMBDA { return encoder.words(values, {}, divisor); };
      };
      for (int64_t i = 0; i < blocks; i += 4) step(words_of_two(i), words_of_two(i + 2));
    }
  } else if (block == 2 * kWords) {
    for (int64_t i = 0; i < blocks; ++i) step(words_of(i), words_of(i));
  } else {
    for (int64_t i = 0; i < blocks; ++i) {
      const auto both = words_of(i);
      const uint16_t* const end = x + block;
      do {
        step(both, both);
      } while (x != end);
    }
  }
  return encoder.failed() ? 0 : blocks;
}

/// The same, with the fastest encoder that succeeds.
template <class Isa, class F, class T>
TB_INLINE int64_t encode_words(const uint16_t* x, RowSegment segment, const Scalings& scalings,
                               uint8_t* codes) {
  if constexpr (F::kIsInteger) {
    return encode_with<Isa, F>(IntegerEncoder<Isa, F, T>{}, x, segment, scalings, codes);
  } else {
    if constexpr (F::kCodeBits == 4 && T::kDType == DType::bfloat16) {
      if (segment.block == Mxfp4::kBlock) {
        const int64_t done =
            encode_with<Isa, F>(QuarterEncoder<Isa>{}, x, segment, scalings, codes);
        if (done > 0) return done;
      }
    }
    return encode_with<Isa, F>(FloatEncoder<Isa, F, T>{}, x, segment, scalings, codes);
  }
}

}  // namespace tightbit::cpu
