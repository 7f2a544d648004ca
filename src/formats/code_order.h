// The order of a matrix's code bytes in memory, standard or packed.
#pragma once

#include "formats/fragment_order.h"
#include "formats/gguf/panel_order.h"
#include "formats/gguf/tile_order.h"
#include "formats/registry.h"

namespace tightbit {

/// How packing takes GGUF's blocks apart.
enum class GgufOrder : uint8_t {
  none,
  /// gguf/tile_order.h
  tiles,
  /// gguf/panel_order.h
  panels,
};

/// Rows are grouped into panels. Within a panel they are interleaved, `run_bytes` at a time:
///
///   row 0 run 0 | row 1 run 0 | ... | last row run 0 | row 0 run 1 | ...
///
/// Row-major order is the case of one row to a panel. Packing pads the rows to whole panels, and
/// each row to a multiple of `row_multiple` bytes, with zeros.
struct CodeOrder {
  int panel_rows = 1;
  int run_bytes = 1;
  int row_multiple = 1;
  /// If set, one run of all the rows is one packed tile of fragment_order.h.
  Fragments fragments = Fragments::none;
  /// If set, scales and zero points that vary along a row are packed in TableOrder::grouped, with
  /// zeros for as many more as would fill the row up to a multiple of this many elements.
  int grouped_columns = 0;
  /// If set, it describes the inside of a panel, and of the above only `panel_rows` counts.
  GgufOrder gguf_order = GgufOrder::none;

  [[nodiscard]] TB_HD bool is_row_major() const { return panel_rows == 1; }

  /// The bytes from one packed panel to the next.
  [[nodiscard]] TB_HD int64_t panel_stride(int64_t row_bytes) const {
    return round_up(row_bytes, row_multiple) * panel_rows;
  }

  /// The same for rows of `columns` values, in any order.
  [[nodiscard]] int64_t panel_stride(const Format& format, int64_t columns) const {
    if (gguf_order != GgufOrder::tiles)
      return panel_stride(columns / format.block_size * format.type_size);
    return visit_gguf(format.id,
                      [&]<class F>(F) { return gguf::PackedTile<F>::kSizes.panel_bytes(columns); });
  }

  /// Calls `visitor` with the fields of a row of GGUF's blocks, from the start of the row's panel.
  TB_CALLS_EITHER_SIDE
  template <gguf::BlockFormat F, class Visitor>
  TB_HD decltype(auto) visit_row(int64_t row, int64_t columns, const Visitor& visitor) const {
    if (gguf_order == GgufOrder::tiles)
      return visitor(gguf::TileRow<F>{static_cast<int>(row % gguf::kTileRows), columns});
    if (gguf_order == GgufOrder::panels)
      return visitor(gguf::PanelRow<F>{static_cast<int>(row % gguf::kPanelRows)});
    return visitor(gguf::StandardRow<F>{});
  }

  [[nodiscard]] TB_HD int64_t offset(int64_t row, int64_t byte, int64_t panel_stride) const {
    if (is_row_major()) return row * panel_stride + byte;
    return row / panel_rows * panel_stride +
           (byte / run_bytes * panel_rows + row % panel_rows) * run_bytes + byte % run_bytes;
  }

  /// The byte that the standard layout has at [row][byte].
  [[nodiscard]] TB_HD uint8_t read(const uint8_t* codes, int64_t row, int64_t byte,
                                   int64_t panel_stride) const {
    if (fragments == Fragments::none) return codes[offset(row, byte, panel_stride)];
    const auto tile_row = static_cast<int>(row % fragments::kTileRows);
    const auto tile_byte = static_cast<int>(byte % (fragments::kTileColumns / 2));
    const uint8_t* tile = codes + row / fragments::kTileRows * panel_stride +
                          (byte - tile_byte) * fragments::kTileRows;
    return fragments::standard_byte(fragments, reinterpret_cast<const uint32_t*>(tile), tile_row,
                                    tile_byte);
  }

  bool operator==(const CodeOrder&) const = default;
};

}  // namespace tightbit
