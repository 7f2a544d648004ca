// GGUF's 4-bit formats with uneven levels. Each comment lists the bytes in order.
#pragma once

#include "formats/gguf/small_blocks.h"

namespace tightbit::gguf {

/// Sixteen levels that lie closer together near zero.
struct UnevenNibble {
  static constexpr int kBits = 4;
  static constexpr int kMin = -127;
  static constexpr int kMax = 113;
  static constexpr bool kIsUniform = false;

  /// The levels as signed bytes, the first lowest: a table that a GPU can hold in registers.
  ///   -127, -104, -83, -65, -49, -35, -22, -10,    1, 13, 25, 38, 53, 69, 89, 113
  static constexpr uint64_t kLowerLevels = 0xF6EADDCFBFAD9881U;
  static constexpr uint64_t kUpperLevels = 0x7159453526190D01U;

  TB_HD static constexpr int value(uint32_t bits) {
    return static_cast<int8_t>((bits < 8 ? kLowerLevels : kUpperLevels) >> (bits % 8 * 8));
  }
};

/// scale | nibbles[16]
struct Iq4Nl : SmallBlocks<18> {
  static constexpr Format kFormat = describe("iq4_nl");
  using Code = UnevenNibble;
  TB_HD static constexpr Field code(int i) { return {halved(2, i)}; }
};

/// scale | sub-scales' high bits[2] | their nibbles[4] | nibbles[16] for each group
struct Iq4Xs : Blocks<256, 136, 32> {
  static constexpr Format kFormat = describe("iq4_xs");
  using Code = UnevenNibble;
  using SubScale = OffsetBinary<6, 32>;

  TB_HD static constexpr Field scale() { return float16_at(0); }
  TB_HD static constexpr Field sub_scale(int group) {
    return {nibble(4 + group / 2, group % 2), two_bits(2 + group / 4, group % 4)};
  }
  TB_HD static constexpr Field code(int i) { return {halved(8 + i / 32 * 16, i % 32)}; }
};

}  // namespace tightbit::gguf
