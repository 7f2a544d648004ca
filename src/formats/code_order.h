// The order of a matrix's code bytes in memory, standard or packed.
#pragma once

#include "base/bits.h"

namespace tightbit {

/// Rows are grouped into panels. Within a panel they take turns, `run_bytes` at a time:
///
///   row 0 run 0 | row 1 run 0 | ... | last row run 0 | row 0 run 1 | ...
///
/// Row-major order is the case of one row to a panel. Packing pads the rows to whole panels, and
/// each row to a multiple of `row_multiple` bytes, with zeros.
struct CodeOrder {
  int panel_rows = 1;
  int run_bytes = 1;
  int row_multiple = 1;

  [[nodiscard]] TB_HD bool is_row_major() const { return panel_rows == 1; }

  /// The bytes from one packed panel to the next.
  [[nodiscard]] TB_HD int64_t panel_stride(int64_t row_bytes) const {
    return round_up(row_bytes, row_multiple) * panel_rows;
  }

  [[nodiscard]] TB_HD int64_t offset(int64_t row, int64_t byte, int64_t panel_stride) const {
    if (is_row_major()) return row * panel_stride + byte;
    return row / panel_rows * panel_stride +
           (byte / run_bytes * panel_rows + row % panel_rows) * run_bytes + byte % run_bytes;
  }

  bool operator==(const CodeOrder&) const = default;
};

}  // namespace tightbit
