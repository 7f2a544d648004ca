// GGUF blocks in the order in which a GPU's MMAs take them from registers.
//
// A panel is 64 rows: its packed tiles of 64 columns, and then, for a format with sub-scales, each
// block's `scale` and `min` as [block][row]. Rows and columns are padded with zeros. A packed tile
// is
//
//   main plane | extra plane | an entry for each group and row
//
// The main plane has 2, 4 or 8 bits of each code, and the extra plane the rest. Both are
// [thread: 128][words], so that one load fetches a thread's share. A thread has 16 registers of two
// codes, as the instructions want them; a word's low half has the first code of each of its
// registers, and its high half the second. An entry is the group's `sub_scale` and `sub_min`, or
// for a format without them its `scale` and `min`.
#pragma once

#include "formats/gguf/block.h"

namespace tightbit::gguf {

inline constexpr int kTileRows = 64;
inline constexpr int kTileColumns = 64;
inline constexpr int kTileThreads = 128;
inline constexpr int kTileRegisters = 16;
/// The block of every format that has sub-scales.
inline constexpr int kHeaderColumns = 256;

/// The sizes that copying needs.
struct TileSizes {
  int tile_bytes = 0;
  /// Of one block of one panel, after the packed tiles. Zero for a format without sub-scales.
  int header_bytes = 0;

  [[nodiscard]] TB_HD constexpr int64_t headers_start(int64_t columns) const {
    return ceil_div(columns, kTileColumns) * tile_bytes;
  }
  [[nodiscard]] TB_HD constexpr int64_t panel_bytes(int64_t columns) const {
    return headers_start(columns) + columns / kHeaderColumns * header_bytes;
  }
};

template <BlockFormat F>
struct PackedTile {
  static constexpr int kBits = F::Code::kBits;
  static constexpr int kMainBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
  static constexpr int kExtraBits = kBits - kMainBits;
  static constexpr int kGroups = kTileColumns / F::kGroup;

  static constexpr int kFloatsBytes = kHasOffset<F> ? 4 : 2;
  /// A `sub_min` shares its byte if there is room.
  static constexpr bool kSharesByte = F::SubScale::kBits <= 4;
  static constexpr int kEntryBytes =
      kHasSubScales<F> ? (kHasOffset<F> && !kSharesByte ? 2 : 1) : kFloatsBytes;

  // A plane of n bits gives each thread n words.
  static constexpr int kExtraStart = kTileThreads * 4 * kMainBits;
  static constexpr int kEntriesStart = kTileThreads * 4 * kBits;
  static constexpr TileSizes kSizes{kEntriesStart + kGroups * kTileRows * kEntryBytes,
                                    kHasSubScales<F> ? kTileRows * kFloatsBytes : 0};
  static_assert(F::kValues == (kHasSubScales<F> ? kHeaderColumns : F::kGroup));

  /// Where a register's bits lie among the 16-bit halves of a thread's words, laid end to end.
  TB_HD static constexpr int main_place(int index) { return index * kMainBits; }
  /// Neighbours change places, so that one shift serves both.
  TB_HD static constexpr int extra_place(int index) { return (index ^ 1) * kExtraBits; }
  /// Main bits are decoded where they lie in their byte. The extra bits go above them if the byte
  /// has room, and are otherwise the code's lowest.
  TB_HD static constexpr bool extra_is_high(int index) {
    return main_place(index) % 8 + kBits <= 8;
  }

  /// A thread has two rows, 8 apart, and of each 8 columns two neighbours.
  TB_HD static constexpr int row_of(int thread, int index) {
    return thread / 32 * 16 + thread % 32 / 4 + index % 2 * 8;
  }
  TB_HD static constexpr int column_of(int thread, int index) {
    return index / 2 * 8 + thread % 4 * 2;
  }

  TB_HD static constexpr Field code(int row, int column) {
    const int thread = row / 16 * 32 + row % 8 * 4 + column % 8 / 2;
    const int index = column / 8 * 2 + row / 8 % 2;
    const auto piece = [&](int start, int bits, int place) {
      const int word = thread * bits + place / 16;
      return Bits{start + 4 * word + column % 2 * 2 + place % 16 / 8, place % 8, bits};
    };
    const Bits main = piece(0, kMainBits, main_place(index));
    const Bits extra = piece(kExtraStart, kExtraBits, extra_place(index));
    return extra_is_high(index) ? Field{main, extra} : Field{extra, main};
  }

  /// Entries are [warp][group][row % 16], so that a warp's lie together.
  TB_HD static constexpr int entry(int row, int group) {
    return kEntriesStart + ((row / 16 * kGroups + group) * 16 + row % 16) * kEntryBytes;
  }
};

/// The fields of one row of a panel: see StandardRow.
template <BlockFormat F>
struct TileRow {
  using Layout = PackedTile<F>;
  static constexpr int kTileBytes = Layout::kSizes.tile_bytes;

  int row;
  int64_t columns;

  [[nodiscard]] TB_HD constexpr Field code(int64_t column) const {
    return Layout::code(row, static_cast<int>(column % kTileColumns))
        .moved(column / kTileColumns * kTileBytes);
  }
  [[nodiscard]] TB_HD constexpr Field sub_scale(int64_t group) const {
    return {{entry(group), 0, F::SubScale::kBits}};
  }
  [[nodiscard]] TB_HD constexpr Field sub_min(int64_t group) const {
    if constexpr (!kHasOffset<F>) return {};
    return {{entry(group) + (Layout::kSharesByte ? 0 : 1), Layout::kSharesByte ? 4 : 0,
             F::SubScale::kBits}};
  }
  [[nodiscard]] TB_HD constexpr Field scale(int64_t block) const {
    constexpr TileSizes kSizes = Layout::kSizes;
    if constexpr (!kHasSubScales<F>) return float16_at(entry(block));
    return float16_at(kSizes.headers_start(columns) +
                      (block * kTileRows + row) * Layout::kFloatsBytes);
  }
  [[nodiscard]] TB_HD constexpr Field min(int64_t block) const {
    return kHasOffset<F> ? scale(block).moved(2) : Field{};
  }

 private:
  [[nodiscard]] TB_HD constexpr int64_t entry(int64_t group) const {
    return group / Layout::kGroups * kTileBytes +
           Layout::entry(row, static_cast<int>(group % Layout::kGroups));
  }
};

}  // namespace tightbit::gguf
