// GGUF's blocks of 32 evenly spaced values. Each comment lists the bytes in order.
#pragma once

#include "formats/gguf/block.h"

namespace tightbit::gguf {

/// Sixteen bytes hold the first half of 32 codes in their low nibbles, and the second in their
/// high.
TB_HD constexpr Bits halved(int first_byte, int i) { return nibble(first_byte + i % 16, i / 16); }

template <int Bytes>
struct SmallBlocks : Blocks<32, Bytes, 32> {
  TB_HD static constexpr Field scale() { return float16_at(0); }
};

template <int Bytes>
struct SmallBlocksWithMin : SmallBlocks<Bytes> {
  static constexpr Offset kOffset = Offset::added;
  TB_HD static constexpr Field min() { return float16_at(2); }
};

/// scale | nibbles[16]
struct Q4Symmetric : SmallBlocks<18> {
  static constexpr Format kFormat = describe("q4_0");
  using Code = OffsetBinary<4, 8>;
  TB_HD static constexpr Field code(int i) { return {halved(2, i)}; }
};

/// scale | min | nibbles[16]
struct Q4WithMin : SmallBlocksWithMin<20> {
  static constexpr Format kFormat = describe("q4_1");
  using Code = OffsetBinary<4, 0>;
  TB_HD static constexpr Field code(int i) { return {halved(4, i)}; }
};

/// scale | fifth bits[4] | nibbles[16]
struct Q5Symmetric : SmallBlocks<22> {
  static constexpr Format kFormat = describe("q5_0");
  using Code = OffsetBinary<5, 16>;
  TB_HD static constexpr Field code(int i) { return {halved(6, i), one_bit(2 + i / 8, i % 8)}; }
};

/// scale | min | fifth bits[4] | nibbles[16]
struct Q5WithMin : SmallBlocksWithMin<24> {
  static constexpr Format kFormat = describe("q5_1");
  using Code = OffsetBinary<5, 0>;
  TB_HD static constexpr Field code(int i) { return {halved(8, i), one_bit(4 + i / 8, i % 8)}; }
};

/// scale | codes[32]
struct Q8Symmetric : SmallBlocks<34> {
  static constexpr Format kFormat = describe("q8_0");
  using Code = SignedByte;
  TB_HD static constexpr Field code(int i) { return {whole_byte(2 + i)}; }
};

}  // namespace tightbit::gguf
