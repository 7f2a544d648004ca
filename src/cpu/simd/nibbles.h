// The decoders of 4-bit codes. All that they know of a format is its 16 values.
#pragma once

#include "cpu/simd/decoders.h"

namespace tightbit::cpu {

inline constexpr int kNibbles = 16;

/// Each nibble's value, in the forms that decoders look up.
template <class Isa, class F>
struct NibbleTables {
  /// Dividing the values by this makes integers. INT4's are negated, to -7..8, which lets one more
  /// power of two of their products with -128..127 fit 16 bits.
  static constexpr float kUnit = F::kIsInteger ? -1.0F : 0.5F;
  static constexpr int kLowest = F::kIsInteger ? -7 : -12;
  static constexpr int kHighest = F::kIsInteger ? 8 : 12;

  /// Those integers, less kLowest.
  uint8_t raised[kNibbles] = {};
  uint32_t fp32[kNibbles] = {};
  uint16_t bf16[kNibbles] = {};
  uint8_t bf16_low[kNibbles] = {};
  uint8_t bf16_high[kNibbles] = {};

  constexpr NibbleTables() {
    for (int code = 0; code < kNibbles; ++code) {
      const float value =
          F::kIsInteger ? static_cast<float>(code - kNibbleOrigin) : E2m1::decode(code);
      raised[code] = static_cast<uint8_t>(value / kUnit - kLowest);
      fp32[code] = bits_of(value);
      bf16[code] = static_cast<uint16_t>(fp32[code] >> 16);
      bf16_low[code] = static_cast<uint8_t>(bf16[code]);
      bf16_high[code] = static_cast<uint8_t>(bf16[code] >> 8);
    }
  }
};

template <class Dot, class F>
struct NibbleDecoder : DecoderBase<Dot, kRunNibbles> {
  using Isa = typename Dot::Isa;
  using Bytes = typename Isa::Uchars;
  using Tables = NibbleTables<Isa, F>;
  static constexpr Tables kTables{};

  /// The low nibble of each byte, or the high one.
  template <class Runs>
  TB_INLINE static Bytes nibbles(Runs runs, int half) {
    return as<Bytes>(as<typename Isa::Words>(runs) >> (4 * half)) & 0x0F;
  }

  /// Looks those up in `raised`.
  TB_INLINE static Bytes raised(typename Isa::Ints runs, int half) {
    if constexpr (F::kIsInteger) {
      return nibbles(~runs, half);
    } else if constexpr (Isa::kHasByteLookup) {
      return Isa::look_up(kTables.raised, nibbles(runs, half));
    } else {
      using Chars = typename Isa::Chars;
      const auto codes = as<Chars>(nibbles(runs, half));
      const Chars magnitudes = codes & 7;
      const Chars doubled =
          (magnitudes > 4 ? magnitudes + magnitudes - 4 : magnitudes) + ((magnitudes == 7) & 2);
      return as<Bytes>((codes > 7 ? -doubled : doubled) - Tables::kLowest);
    }
  }
};

template <class Dot, class F>
  requires(F::kCodeBits == 4 && Dot::kIsUnsigned)
struct Decoder<Dot, F> : NibbleDecoder<Dot, F> {
  using Ints = typename Dot::Ints;
  using Tables = NibbleTables<typename Dot::Isa, F>;
  static constexpr int kOffset = -Tables::kLowest;
  static constexpr float kUnit = Tables::kUnit;
  /// Each 16-bit half of a sum takes half of the columns.
  static constexpr int kMaxSegmentColumns = !Dot::kIsShort  ? kChunkSteps * Dot::kStepValues
                                            : F::kIsInteger ? 64
                                                            : 32;
  static_assert(!Dot::kIsShort || (kMaxSegmentColumns / 2 * Tables::kHighest * -128 >= INT16_MIN &&
                                   kMaxSegmentColumns / 2 * Tables::kLowest * -128 <= INT16_MAX));

  TB_INLINE Ints operator()(Ints runs, int step) const {
    return as<Ints>(this->raised(runs, step));
  }
};

template <class Isa, class F>
  requires(F::kCodeBits == 4)
struct Decoder<Bf16Dot<Isa>, F> : NibbleDecoder<Bf16Dot<Isa>, F> {
  using Ints = typename Isa::Ints;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    return Isa::look_up_words(this->kTables.bf16, as<typename Isa::Uints>(runs) >> (4 * step));
  }
};

template <class Isa, class F>
  requires(F::kCodeBits == 4)
struct Decoder<Fp32Dot<Isa>, F> : NibbleDecoder<Fp32Dot<Isa>, F> {
  using Ints = typename Isa::Ints;
  using Tables = NibbleTables<Isa, F>;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    const Tables& tables = this->kTables;
    if constexpr (Isa::kHasWideLookup) {
      return Isa::look_up_lanes(tables.fp32, as<typename Isa::Uints>(runs) >> (4 * step));
    } else if constexpr (Isa::kDecodesByBytes) {
      const auto codes = this->nibbles(Isa::order_for_zip(runs), step % 2);
      return join_bytes<Isa>(Isa::look_up(tables.bf16_low, codes),
                             Isa::look_up(tables.bf16_high, codes), step / 2);
    } else {
      const auto integers = as<Ints>(this->raised(runs, step % 2) - uint8_t{-Tables::kLowest});
      return as<Ints>(signed_byte<Isa>(integers, step / 2) * Tables::kUnit);
    }
  }
};

}  // namespace tightbit::cpu
