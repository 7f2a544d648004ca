// The decoders of INT4 and E2M1 codes, by the tables of nibble_tables.h.
#pragma once

#include "cpu/simd/matmul/decoders.h"

namespace tightbit::cpu {

template <class Dot, class F>
struct NibbleDecoder : DecoderBase<Dot, kRunNibbles> {
  using Isa = typename Dot::Isa;
  using Bytes = typename Isa::Uchars;
  using Tables = NibbleTables<Isa, F>;
  static constexpr Tables kTables{};

  /// The low nibble of each byte, or the high one.
  template <class Runs>
  TB_INLINE static Bytes nibbles(Runs runs, int half) {
    if constexpr (Isa::kShiftsBytes)
      return half == 0 ? as<Bytes>(runs) & 0x0F : as<Bytes>(runs) >> 4;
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
  static constexpr float kQuantum = Tables::kQuantum;
  /// Each 16-bit half of an accumulator takes half of the columns.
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
  requires(F::kCodeBits == 4 && !kIsNf4<F>)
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
      return as<Ints>(signed_byte<Isa>(integers, step / 2) * Tables::kQuantum);
    }
  }
};

}  // namespace tightbit::cpu
