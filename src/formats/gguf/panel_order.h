// GGUF blocks in the order in which a CPU's vector lanes take them, one row to a lane.
//
// A panel is 16 rows, padded with zeros, and holds their first blocks, then their second ones, and
// so on. Within those the rows are interleaved, a run of four bytes at a time:
//
//   row 0 bytes 0-3 | row 1 bytes 0-3 | ... | row 15 bytes 0-3 | row 0 bytes 4-7 | ...
//
// So nothing is added, and packing is a transpose. It works because GGUF keeps the bits of four
// neighbouring codes at the same place in four neighbouring bytes. There are two exceptions:
//
// - In a block that is no whole number of runs, `scale` is a short run of two bytes.
// - Where a block has its codes' high bits in order in one run, bit i moves to byte i % 4.
#pragma once

#include "formats/gguf/block.h"

namespace tightbit::gguf {

inline constexpr int kPanelRows = 16;
inline constexpr int kPanelRunBytes = 4;
inline constexpr int kShortRunBytes = 2;

/// Where the runs lie among the bytes of a block in the standard layout.
struct PanelRuns {
  static constexpr int kAbsent = -1;

  int block_bytes = 0;
  /// The block's first two bytes, its last two, or absent.
  int short_run = kAbsent;
  /// The run whose bits move, or absent.
  int spread_run = kAbsent;

  [[nodiscard]] TB_HD constexpr int first_run() const {
    return short_run == 0 ? kShortRunBytes : 0;
  }
  [[nodiscard]] TB_HD constexpr int runs() const { return block_bytes / kPanelRunBytes; }

  /// Where some bits of one row's block lie among a panel's blocks.
  [[nodiscard]] TB_HD constexpr Bits place(int row, const Bits& bits) const {
    const auto byte = static_cast<int>(bits.byte);
    if (short_run != kAbsent && byte - byte % kShortRunBytes == short_run) {
      return {short_run * kPanelRows + row * kShortRunBytes + byte % kShortRunBytes, bits.shift,
              bits.count};
    }
    const int within = (byte - first_run()) % kPanelRunBytes;
    const int start = (byte - within) * kPanelRows + row * kPanelRunBytes;
    if (byte - within != spread_run) return {start + within, bits.shift, bits.count};
    const int bit = 8 * within + bits.shift;
    return {start + bit % kPanelRunBytes, bit / kPanelRunBytes, bits.count};
  }
};

template <BlockFormat F>
TB_HD constexpr PanelRuns panel_runs() {
  PanelRuns runs{F::kBytes};
  if (F::kBytes % kPanelRunBytes != 0) runs.short_run = static_cast<int>(F::scale().low.byte);
  const Bits high = F::code(0).high;
  if (high.count > 0 && high.byte == F::code(1).high.byte)
    runs.spread_run = static_cast<int>(high.byte);
  return runs;
}

/// The fields of one row of a panel: see StandardRow.
template <BlockFormat F>
struct PanelRow {
  int row;

  [[nodiscard]] TB_HD constexpr Field code(int64_t column) const {
    return placed(F::code(static_cast<int>(column % F::kValues)), column / F::kValues);
  }
  [[nodiscard]] TB_HD constexpr Field sub_scale(int64_t group) const {
    return placed(F::sub_scale(static_cast<int>(group % F::kGroups)), group / F::kGroups);
  }
  [[nodiscard]] TB_HD constexpr Field sub_min(int64_t group) const {
    return placed(F::sub_min(static_cast<int>(group % F::kGroups)), group / F::kGroups);
  }
  [[nodiscard]] TB_HD constexpr Field scale(int64_t block) const {
    return placed(F::scale(), block);
  }
  [[nodiscard]] TB_HD constexpr Field min(int64_t block) const { return placed(F::min(), block); }

 private:
  [[nodiscard]] TB_HD constexpr Field placed(const Field& field, int64_t block) const {
    constexpr PanelRuns kRuns = panel_runs<F>();
    return Field{kRuns.place(row, field.low), kRuns.place(row, field.high)}.moved(
        block * kPanelRows * F::kBytes);
  }
};

}  // namespace tightbit::gguf
