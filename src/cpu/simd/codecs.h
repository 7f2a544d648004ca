// The conversions of numeric/ and formats/, on vectors, with the same bits.
#pragma once

#include <type_traits>

#include "cpu/simd/nf4.h"
#include "cpu/simd/nibble_tables.h"
#include "cpu/simd/vector.h"
#include "formats/registry.h"
#include "numeric/floats.h"

namespace tightbit::cpu {

/// The formats that the code in this folder handles. Any other runs on the reference kernels.
using VectorFormats =
    FormatList<Fp8E4m3, Fp8E4m3Fnuz, Fp8E5m2, Fp8E5m2Fnuz, Int8, Int4, Nvfp4, Mxfp4, Mxfp8, Nf4>;

/// Whether the codes name levels of float32's precision, which rules out all that is done in bf16.
template <class F>
inline constexpr bool kIsNf4 = std::is_same_v<F, Nf4>;

/// Formats with the same codes share the kernels of one of them.
template <class F>
using CodesOf = std::conditional_t<std::is_same_v<F, Mxfp4>, Nvfp4,
                                   std::conditional_t<std::is_same_v<F, Mxfp8>, Fp8E4m3, F>>;

inline constexpr int kBf16MantissaBits = kFloatMantissaBits - 16;

template <class F>
inline constexpr int kCodesInByte = 8 / F::kCodeBits;

template <class Isa, class T>
TB_INLINE typename Isa::Floats load_floats(const typename T::Storage* from) {
  using Floats = typename Isa::Floats;
  if constexpr (T::kDType == DType::float32) {
    return load<Floats>(from);
  } else if constexpr (T::kDType == DType::float16) {
    return Isa::widen_fp16(load<typename Isa::HalfWords>(from));
  } else {
    return as<Floats>(Isa::load_words(from) << 16);
  }
}

/// The high half of each lane is the nearest bf16 value. A NaN must have no bits in the low half.
template <class Isa>
TB_INLINE typename Isa::Uints round_to_bf16(typename Isa::Floats values) {
  const auto bits = as<typename Isa::Uints>(values);
  return bits + 0x7FFFU + ((bits >> 16) & 1U);
}

/// The vector of T's storage that holds these floats, rounded, given that any NaN is a short one.
template <class Isa, class T>
TB_INLINE auto narrow_numbers(typename Isa::Floats values) {
  if constexpr (T::kDType == DType::float32) {
    return values;
  } else if constexpr (T::kDType == DType::float16) {
    return Isa::narrow_fp16(values);
  } else {
    return Isa::unzip(as<typename Isa::Ints>(round_to_bf16<Isa>(values))).high;
  }
}

/// The same for any floats.
template <class Isa, class T>
TB_INLINE auto narrow(typename Isa::Floats values) {
  using Uints = typename Isa::Uints;
  if constexpr (T::kDType != DType::float32) {
    constexpr uint32_t kNan = T::kDType == DType::float16 ? ~kFloatSignBit : kFloatNanBits;
    const auto nan = values != values;  // NOLINT(misc-redundant-expression)
    values = as<typename Isa::Floats>(nan ? splat<Uints>(kNan) : as<Uints>(values));
  }
  return narrow_numbers<Isa, T>(values);
}

/// 2 * kLanes consecutive values. Each lane has two neighbours, as it does of 16-bit floats in
/// memory, so little or nothing has to cross lanes.
template <class V>
struct Pairs {
  V even;
  V odd;
};

template <class Isa, class T>
TB_INLINE Pairs<typename Isa::Floats> load_pairs(const uint16_t* from) {
  using Floats = typename Isa::Floats;
  if constexpr (T::kDType == DType::float16) {
    const auto halves = Isa::unzip(load<typename Isa::Ints>(from));
    return {Isa::widen_fp16(halves.low), Isa::widen_fp16(halves.high)};
  } else {
    const auto both = load<typename Isa::Uints>(from);
    return {as<Floats>(both << 16), as<Floats>(both & 0xFFFF0000U)};
  }
}

/// Rounds as `narrow_numbers` does.
template <class Isa, class T>
TB_INLINE void store_pairs(uint16_t* to, typename Isa::Floats even, typename Isa::Floats odd) {
  if constexpr (T::kDType == DType::float16) {
    const auto words = [](auto values) TB_INLINE_LAMBDA {
      const auto halves = Isa::narrow_fp16(values);
      return as<typename Isa::Uints>(Isa::load_words(reinterpret_cast<const uint16_t*>(&halves)));
    };
    store(to, words(even) | words(odd) << 16);
  } else {
    store(to, round_to_bf16<Isa>(even) >> 16 | (round_to_bf16<Isa>(odd) & 0xFFFF0000U));
  }
}

/// Rounds magnitudes to a small float's precision, saturating. A NaN saturates too.
template <class Isa, class Element>
struct Rounding {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;

  TB_INLINE explicit Rounding(Ints magnitudes) {
    const Ints bits = min_of(magnitudes, splat<Ints>(int32_t{Element::kMaxBits}));
    binade =
        max_of(bits & int32_t{kFloatInfinityBits}, splat<Ints>(int32_t{Element::kMinNormalBits}));
    rounder = as<Floats>(binade + (Element::kDroppedBits << kFloatMantissaBits));
    sum = as<Floats>(bits) + rounder;
  }

  [[nodiscard]] TB_INLINE Floats value() const { return sum - rounder; }
  /// In the low byte. The significand's leading one carries into the exponent field.
  [[nodiscard]] TB_INLINE Ints code() const {
    return as<Ints>(sum) + ((binade - int32_t{Element::kMinNormalBits}) >> Element::kDroppedBits);
  }

  Ints binade;
  /// A power of two whose last place is the code's last place. Adding it does the rounding, and
  /// leaves the code's significand in the low bits.
  Floats rounder;
  Floats sum;
};

template <class Isa>
TB_INLINE typename Isa::Ints magnitudes_of(typename Isa::Floats values) {
  return as<typename Isa::Ints>(values) & int32_t{~kFloatSignBit};
}

/// SmallFloat::encode. Each code is the low byte of its lane.
template <class Isa, class Element>
TB_INLINE typename Isa::Ints encode_small_float(typename Isa::Floats values) {
  using Ints = typename Isa::Ints;
  const Ints unsigned_bits = magnitudes_of<Isa>(values);
  const Ints magnitude = Rounding<Isa, Element>(unsigned_bits).code();
  Ints code = magnitude | ((as<Ints>(values) >> 31) & int32_t{Element::kSignBit});
  if constexpr (Element::kSpecials == Specials::nan_negative_zero) {
    code = (magnitude & 0xFF) == 0 ? Ints{} : code;
  }
  return unsigned_bits > int32_t{kFloatInfinityBits} ? splat<Ints>(int32_t{Element::kNanCode})
                                                     : code;
}

/// Makes zero of a NaN.
template <class Floats>
TB_INLINE Floats numbers_of(Floats values) {
  return values == values ? values : Floats{};  // NOLINT(misc-redundant-expression)
}

/// E2m1::encode, in fewer instructions. Before rounding, a magnitude's code is the least of three
/// lines, one for each spacing of the values, and of the largest code.
template <class Isa>
TB_INLINE typename Isa::Ints encode_e2m1(typename Isa::Floats values) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  values = numbers_of(values);
  const auto magnitudes = as<Floats>(magnitudes_of<Isa>(values));
  const auto line = [&](float slope, float start) TB_INLINE_LAMBDA {
    return as<Ints>(Isa::fma(magnitudes, splat<Floats>(slope), splat<Floats>(kRounder + start)));
  };
  const Ints largest = as<Ints>(splat<Floats>(kRounder + E2m1::kMaxCode));
  const Ints codes = min_of(min_of(line(2.0F, 0.0F), as<Ints>(magnitudes + (kRounder + 2.0F))),
                            min_of(line(0.5F, 4.0F), largest));
  return codes | ((as<Ints>(values) >> 31) & int32_t{E2m1::kSignBit});
}

/// Every FP8 value is an fp16 value times kFactor, so the processor's fp16 conversion decodes it.
template <class Element>
struct Fp8AsFp16 {
  static constexpr int kShift = Element::kMantissaBits - 2;
  /// E5M2 without infinities has finite values under the exponent that fp16 keeps for them.
  static constexpr bool kHalved = kShift == 0 && Element::kSpecials != Specials::ieee;
  static constexpr float kFactor = power_of_two(Float16::Codec::kBias - Element::kBias + kHalved);

  /// Each code is the high byte of its word, above a zero byte.
  template <class Words>
  TB_INLINE static Words bits(Words codes) {
    using Shorts = Vector<int16_t, sizeof(Words)>;
    constexpr int16_t kExponentOne = 0x0400;
    constexpr uint16_t kSign = 0x8000;
    constexpr uint16_t kNan = 0x7E00;
    if constexpr (Element::kSpecials == Specials::ieee) return codes;
    if constexpr (Element::kSpecials == Specials::nan_all_ones) {
      return mark_nan(as<Words>(as<Shorts>(codes) >> kShift));
    }
    const Shorts magnitude = as<Shorts>(codes) & 0x7FFF;
    const Words moved =
        as<Words>(kHalved ? max_of(magnitude - kExponentOne, magnitude >> 1) : magnitude >> kShift);
    return (codes == kSign ? splat<Words>(kNan) : moved) | (codes & kSign);
  }

  /// For E4M3 codes in their fp16 places, with a copy of the sign as the exponent's top bit. That
  /// must be set for NaN alone, and adding one to a code carries into it only from NaN.
  template <class Words>
  TB_INLINE static Words mark_nan(Words placed) {
    return placed ^ ((placed + 0x80) & 0x4000);
  }

  template <class Isa>
  TB_INLINE static typename Isa::Floats widen(typename Isa::HalfWords bits) {
    return Isa::widen_fp16(bits) * kFactor;
  }
};

/// The values of the codes in the lanes' low nibbles.
template <class Isa, class F>
TB_INLINE typename Isa::Floats decode_nibbles(typename Isa::Ints nibbles) {
  using Floats = typename Isa::Floats;
  using Uints = typename Isa::Uints;
  if constexpr (F::kIsInteger) {
    return to_floats<Isa>((nibbles & 0xF) - kNibbleOrigin);
  } else if constexpr (kIsNf4<F>) {
    return Nf4Codec<Isa>::decode(as<Uints>(nibbles));
  } else {
    static_assert(std::is_same_v<typename F::Element, E2m1>);
    const auto codes = as<Uints>(nibbles);
    const auto normal =
        as<Floats>(((codes & E2m1::kMagnitudeMask) << E2m1::kDroppedBits) + E2m1::kRebias);
    // Read as normal, the two subnormals are 0.5 and 0.75. Only they are below one.
    const Floats magnitude =
        min_of(normal, Isa::fma(normal, splat<Floats>(2.0F), splat<Floats>(-1.0F)));
    return as<Floats>(as<Uints>(magnitude) | ((codes << 28) & kFloatSignBit));
  }
}

/// Stores the codes in the lanes' low bits.
template <class Isa, class F>
TB_INLINE void store_codes(uint8_t* to, typename Isa::Ints codes) {
  if constexpr (F::kCodeBits == 4) {
    const auto pairs = as<typename Isa::Longs>(codes & 0xF);
    Isa::store_long_bytes(to, pairs | pairs >> 28);
  } else {
    Isa::store_bytes(to, codes);
  }
}

/// Stores 2 * kLanes codes. Each is the low byte of its lane.
template <class Isa, class F>
TB_INLINE void store_code_pairs(uint8_t* to, typename Isa::Ints even, typename Isa::Ints odd) {
  using Uints = typename Isa::Uints;
  if constexpr (F::kCodeBits == 4) {
    Isa::store_bytes(to, as<typename Isa::Ints>(as<Uints>(even) | as<Uints>(odd) << 4));
  } else {
    store(to,
          Isa::unzip(as<typename Isa::Ints>((as<Uints>(even) & 0xFF) | as<Uints>(odd) << 8)).low);
  }
}

/// The values of kLanes consecutive codes.
template <class Isa, class F>
TB_INLINE typename Isa::Floats load_codes(const uint8_t* codes) {
  if constexpr (F::kCodeBits == 4) {
    const auto pairs = Isa::load_byte_longs(codes);
    return decode_nibbles<Isa, F>(as<typename Isa::Ints>(pairs | pairs << 28));
  } else if constexpr (F::kIsInteger) {
    return to_floats<Isa>(Isa::load_bytes(codes));
  } else {
    using Codec = Fp8AsFp16<typename F::Element>;
    return Codec::template widen<Isa>(Codec::bits(Isa::load_byte_words(codes) << 8));
  }
}

/// The values of 2 * kLanes.
template <class Isa, class F>
TB_INLINE Pairs<typename Isa::Floats> load_code_pairs(const uint8_t* codes) {
  using Ints = typename Isa::Ints;
  using Uints = typename Isa::Uints;
  if constexpr (F::kCodeBits == 4 && Isa::kHasByteLookup && !F::kIsInteger && !kIsNf4<F>) {
    // A nibble to each word. The high bytes are zero, and so is what they look up.
    static constexpr NibbleTables<Isa, F> kTables{};
    const auto bytes = as<Uints>(Isa::load_bytes(codes));
    const auto nibbles = as<typename Isa::Uchars>((bytes & 0xF) | (bytes << 12 & 0xF0000));
    const Uints both = as<Uints>(Isa::look_up(kTables.bf16_low, nibbles)) |
                       as<Uints>(Isa::look_up(kTables.bf16_high, nibbles)) << 8;
    return load_pairs<Isa, BFloat16>(reinterpret_cast<const uint16_t*>(&both));
  } else if constexpr (F::kCodeBits == 4) {
    const Ints bytes = Isa::load_bytes(codes);
    return {decode_nibbles<Isa, F>(bytes), decode_nibbles<Isa, F>(bytes >> 4)};
  } else if constexpr (F::kIsInteger) {
    const Ints words = Isa::load_words(reinterpret_cast<const uint16_t*>(codes));
    return {signed_byte<Isa>(words, 0), signed_byte<Isa>(words, 1)};
  } else {
    using Codec = Fp8AsFp16<typename F::Element>;
    const auto halves = Isa::unzip(
        as<Ints>(Codec::bits(as<typename Isa::Words>(Isa::load_signed_words(codes) << 8))));
    return {Codec::template widen<Isa>(halves.low), Codec::template widen<Isa>(halves.high)};
  }
}

}  // namespace tightbit::cpu
