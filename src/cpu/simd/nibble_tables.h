// The values of 4-bit codes, as tables that one instruction looks up.
#pragma once

#include "formats/registry.h"

namespace tightbit::cpu {

inline constexpr int kNibbles = 16;

/// Each nibble's value, in the forms that decoders look up.
template <class Isa, class F>
struct NibbleTables {
  /// Dividing the values by this makes integers. INT4's are negated, to -7..8, which lets one more
  /// power of two of their products with -128..127 fit 16 bits.
  static constexpr float kQuantum = F::kIsInteger ? -1.0F : 0.5F;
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
      raised[code] = static_cast<uint8_t>(value / kQuantum - kLowest);
      fp32[code] = bits_of(value);
      bf16[code] = static_cast<uint16_t>(fp32[code] >> 16);
      bf16_low[code] = static_cast<uint8_t>(bf16[code]);
      bf16_high[code] = static_cast<uint8_t>(bf16[code] >> 8);
    }
  }
};

/// Each level of GGUF's uneven codes plus `Origin`, as a byte.
template <class Code, int Origin = 0>
struct LevelTable {
  uint8_t bytes[1 << Code::kBits] = {};

  consteval LevelTable() {
    for (uint32_t bits = 0; bits < sizeof(bytes); ++bits)
      bytes[bits] = static_cast<uint8_t>(Code::value(bits) + Origin);
  }
};

}  // namespace tightbit::cpu
