// NF4's levels on vectors: from quotients to codes, and from codes to floats or to words.
#pragma once

#include "cpu/simd/vector.h"
#include "formats/nf4.h"

namespace tightbit::cpu {

template <class Isa>
class Nf4Codec {
 public:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Uints = typename Isa::Uints;
  using Bytes = typename Isa::Uchars;

  /// The integer that stands for a level of one.
  static constexpr float kLargestWord = 0x1p14F;

  /// Nf4::encode, for quotients that are not NaN.
  TB_INLINE static Ints encode(Floats quotients) {
    Ints codes{};
    Nf4::for_each_boundary([&](float boundary, float /*level*/)
                               TB_INLINE_LAMBDA { codes -= quotients > boundary; });
    return codes;
  }

  /// The levels of those codes.
  TB_INLINE static Floats nearest(Floats quotients) {
    auto levels = splat<Floats>(-Nf4::kQMax);
    Nf4::for_each_boundary([&](float boundary, float level) TB_INLINE_LAMBDA {
      levels = quotients > boundary ? splat<Floats>(level) : levels;
    });
    return levels;
  }

  /// The levels of the codes in the lanes' low nibbles.
  TB_INLINE static Floats decode(Uints nibbles) {
    if constexpr (Isa::kHasWideLookup) {
      return as<Floats>(Isa::look_up_lanes(kTables.floats, nibbles));
    } else if constexpr (Isa::kHasByteLookup) {
      const auto codes = as<Bytes>((nibbles & 0xF) | 0x80808000U);
      Uints bits{};
      TB_UNROLL
      for (int byte = 0; byte < 4; ++byte) bits |= as<Uints>(float_byte(codes, byte)) << (8 * byte);
      return as<Floats>(bits);
    } else {
      Uints bits;
      for (int i = 0; i < Isa::kLanes; ++i) bits[i] = kTables.floats[nibbles[i] & 0xF];
      return as<Floats>(bits);
    }
  }

  /// One byte of each code's level.
  TB_INLINE static Bytes float_byte(Bytes codes, int byte) {
    return Isa::look_up(kTables.float_bytes[byte], codes);
  }

  /// Two of each lane's codes, as multiples of 1 / kLargestWord: the low or the high nibbles of its
  /// first or its second pair of bytes.
  TB_INLINE static Ints words(Ints runs, int half, int pair) {
    using Words = typename Isa::Words;
    if constexpr (Isa::kDecodesByBytes || Isa::kPacks) {
      const auto codes = as<Bytes>(as<Words>(Isa::order_for_zip(runs)) >> (4 * half)) & 0x0F;
      return Isa::zip_bytes(Isa::look_up(kTables.word_bytes[0], codes),
                            Isa::look_up(kTables.word_bytes[1], codes), pair);
    } else {
      const auto bytes = as<Bytes>(runs);
      Words words;
      for (int i = 0; i < 2 * Isa::kLanes; ++i)
        words[i] = kTables.words[bytes[i / 2 * 4 + pair * 2 + i % 2] >> (4 * half) & 0xF];
      return as<Ints>(words);
    }
  }

 private:
  struct Tables {
    uint32_t floats[Nf4::kCodes] = {};
    uint8_t float_bytes[4][Nf4::kCodes] = {};
    uint16_t words[Nf4::kCodes] = {};
    uint8_t word_bytes[2][Nf4::kCodes] = {};
  };

  static constexpr Tables kTables = [] {
    Tables tables;
    for (int code = 0; code < Nf4::kCodes; ++code) {
      const float level = Nf4::level(code);
      tables.floats[code] = bits_of(level);
      tables.words[code] = static_cast<uint16_t>(
          static_cast<int32_t>(level * kLargestWord + (level < 0.0F ? -0.5F : 0.5F)));
      for (int byte = 0; byte < 4; ++byte)
        tables.float_bytes[byte][code] = static_cast<uint8_t>(tables.floats[code] >> (8 * byte));
      for (int byte = 0; byte < 2; ++byte)
        tables.word_bytes[byte][code] = static_cast<uint8_t>(tables.words[code] >> (8 * byte));
    }
    return tables;
  }();
};

}  // namespace tightbit::cpu
