// GGUF's K-quants: blocks of 256, in groups of 16 or 32. Each comment lists the bytes in order.
#pragma once

#include "formats/gguf/block.h"

namespace tightbit::gguf {

/// In all their planes, 32 bytes take 32 codes at a time, from the low bits up.
template <int Count>
TB_HD constexpr Bits stacked(int first_byte, int i) {
  constexpr int kLayers = 8 / Count;
  return {first_byte + i / (32 * kLayers) * 32 + i % 32, i / 32 % kLayers * Count, Count};
}

/// sub-scales and sub-mins[16] | codes[64] | scale | min
struct Q2K : Blocks<256, 84, 16> {
  static constexpr Format kFormat = describe("q2_k");
  using Code = OffsetBinary<2, 0>;
  using SubScale = OffsetBinary<4, 0>;
  static constexpr Offset kOffset = Offset::subtracted;

  TB_HD static constexpr Field sub_scale(int group) { return {nibble(group, 0)}; }
  TB_HD static constexpr Field sub_min(int group) { return {nibble(group, 1)}; }
  TB_HD static constexpr Field code(int i) { return {stacked<2>(16, i)}; }
  TB_HD static constexpr Field scale() { return float16_at(80); }
  TB_HD static constexpr Field min() { return float16_at(82); }
};

/// third bits[32] | low bits[64] | sub-scales' nibbles[8] | their high bits[4] | scale
struct Q3K : Blocks<256, 110, 16> {
  static constexpr Format kFormat = describe("q3_k");
  using Code = OffsetBinary<3, 4>;
  using SubScale = OffsetBinary<6, 32>;

  TB_HD static constexpr Field code(int i) { return {stacked<2>(32, i), stacked<1>(0, i)}; }
  TB_HD static constexpr Field sub_scale(int group) {
    return {nibble(96 + group % 8, group / 8), two_bits(104 + group % 4, group / 4)};
  }
  TB_HD static constexpr Field scale() { return float16_at(108); }
};

/// scale | min | sub-scales[4] | sub-mins[4] | nibbles of both[4] | ...
///
/// The first four groups have the low six bits of a byte. The others have a nibble, and the two
/// bits that the first four leave.
template <int Bytes>
struct SixBitScales : Blocks<256, Bytes, 32> {
  using SubScale = OffsetBinary<6, 0>;
  static constexpr Offset kOffset = Offset::subtracted;

  TB_HD static constexpr Field scale() { return float16_at(0); }
  TB_HD static constexpr Field min() { return float16_at(2); }
  TB_HD static constexpr Field sub_scale(int group) { return six_bits(group, 0); }
  TB_HD static constexpr Field sub_min(int group) { return six_bits(group, 1); }

 private:
  TB_HD static constexpr Field six_bits(int group, int which) {
    const int byte = 4 + 4 * which + group % 4;
    const bool is_split = group >= 4;
    return {nibble(is_split ? 8 + group : byte, is_split ? which : 0),
            two_bits(byte, is_split ? 3 : 2)};
  }
};

/// ... | nibbles[128]
struct Q4K : SixBitScales<144> {
  static constexpr Format kFormat = describe("q4_k");
  using Code = OffsetBinary<4, 0>;
  TB_HD static constexpr Field code(int i) { return {stacked<4>(16, i)}; }
};

/// ... | fifth bits[32] | nibbles[128]
struct Q5K : SixBitScales<176> {
  static constexpr Format kFormat = describe("q5_k");
  using Code = OffsetBinary<5, 0>;
  TB_HD static constexpr Field code(int i) { return {stacked<4>(48, i), stacked<1>(16, i)}; }
};

/// nibbles[128], 64 codes at a time | high bits[64] | sub-scales[16] | scale
struct Q6K : Blocks<256, 210, 16> {
  static constexpr Format kFormat = describe("q6_k");
  using Code = OffsetBinary<6, 32>;
  using SubScale = SignedByte;

  TB_HD static constexpr Field code(int i) {
    return {nibble(i / 128 * 64 + i % 64, i / 64 % 2), stacked<2>(128, i)};
  }
  TB_HD static constexpr Field sub_scale(int group) { return {whole_byte(192 + group)}; }
  TB_HD static constexpr Field scale() { return float16_at(208); }
};

}  // namespace tightbit::gguf
