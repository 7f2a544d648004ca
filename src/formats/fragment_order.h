// 4-bit codes in the order in which a GPU's MMAs take them from registers.
//
// A packed tile is 64 rows by 64 codes, as 512 words: [warp: 4][lane: 32][word: 4]. A warp has 16
// of the rows, and a lane rows lane / 4 and lane / 4 + 8 of those, so one 16-byte load fetches a
// lane's share. Each word has eight slots, whose bits lie where they are cheapest to decode.
#pragma once

#include "base/bits.h"

namespace tightbit {

enum class Fragments : uint8_t {
  none,
  /// For 16-bit instructions. A word covers 16 columns, and slots 2j and 2j + 1 are register j.
  w4a16_e2m1,
  w4a16_uint4,
  w4a16_nf4,
  /// For 8-bit instructions. Two words, one for each row, cover 32 columns. Slots 4j to 4j + 3 are
  /// one register.
  w4a8_e2m1,
};

namespace fragments {

inline constexpr int kTileRows = 64;
inline constexpr int kTileColumns = 64;
inline constexpr int kTileWords = kTileRows * kTileColumns / 8;
inline constexpr int kTileBytes = 4 * kTileWords;

struct Slot {
  int word;
  int index;
};

struct Cell {
  int row;
  int column;
};

TB_HD constexpr Cell cell_of(Fragments kind, Slot slot) {
  const int word = slot.word % 4;
  const int lane = slot.word / 4 % 32;
  const int row = slot.word / 128 * 16 + lane / 4;
  const int index = slot.index;
  if (kind == Fragments::w4a8_e2m1) {
    return {row + word % 2 * 8, word / 2 * 32 + index / 4 * 16 + lane % 4 * 4 + index % 4};
  }
  return {row + index / 2 % 2 * 8, word * 16 + index / 4 * 8 + lane % 4 * 2 + index % 2};
}

TB_HD constexpr Slot slot_of(Fragments kind, Cell cell) {
  const int quad = cell.row / 16 * 32 + cell.row % 8 * 4;
  const int half = cell.row / 8 % 2;
  const int column = cell.column;
  if (kind == Fragments::w4a8_e2m1) {
    return {(quad + column / 4 % 4) * 4 + column / 32 * 2 + half, column / 16 % 2 * 4 + column % 4};
  }
  return {(quad + column / 2 % 4) * 4 + column / 16, column / 8 % 2 * 4 + half * 2 + column % 2};
}

/// The place in its word of one bit of a slot's code. Bit 3 is the sign of an E2M1 code.
TB_HD constexpr int bit_of(Fragments kind, int index, int bit) {
  const int pair = index / 2;
  const int half = index % 2;
  if (kind == Fragments::w4a16_uint4) return 16 * half + 4 * pair + bit;
  if (kind == Fragments::w4a16_nf4) return 4 * index + bit;
  // Magnitudes are selectors for a byte lookup, and signs lie 0 or 4 bits below their byte's top.
  if (kind == Fragments::w4a8_e2m1)
    return bit < 3 ? 4 * index + bit : 8 * (index % 4) + 7 - index / 4 * 4;
  // A bfloat16 wants a magnitude at bits 6 to 8 and a sign at 15. Three pairs are one shift from
  // there. The fourth has the bits that are left, which a rotation and one product gather.
  if (pair < 3) return 16 * half + (bit < 3 ? 6 + bit : 15) - 3 * pair;
  return 16 * (1 - half) + (bit == 0 ? 14 : bit == 3 ? 13 : 9 + bit);
}

TB_HD constexpr uint32_t scatter(Fragments kind, int index, uint32_t code) {
  uint32_t word = 0;
  for (int bit = 0; bit < 4; ++bit) word |= (code >> bit & 1U) << bit_of(kind, index, bit);
  return word;
}

TB_HD constexpr uint32_t gather(Fragments kind, int index, uint32_t word) {
  uint32_t code = 0;
  for (int bit = 0; bit < 4; ++bit) code |= (word >> bit_of(kind, index, bit) & 1U) << bit;
  return code;
}

/// The byte that the standard layout has at [row][byte] of a packed tile.
TB_HD uint8_t standard_byte(Fragments kind, const uint32_t* tile, int row, int byte) {
  const Slot slot = slot_of(kind, {row, 2 * byte});
  const uint32_t word = tile[slot.word];
  return static_cast<uint8_t>(gather(kind, slot.index, word) | gather(kind, slot.index + 1, word)
                                                                   << 4);
}

}  // namespace fragments
}  // namespace tightbit
