// Looking up the scale, or the zero point, that an element has.
#pragma once

#include <bit>
#include <limits>
#include <optional>
#include <type_traits>

#include "base/views.h"
#include "formats/scale_coding.h"
#include "tightbit/format.h"

namespace tightbit {

/// Where the entries of a table lie. Only the first order is public, and only it has a batch.
enum class TableOrder : uint8_t {
  strided,
  /// [row / kTableGroup][column][row % kTableGroup], with `strides.row` from group to group.
  grouped,
  /// TensorRT-LLM's: [row / 128][column / 4][row % 32][row / 32 % 4][column % 4], with
  /// `strides.row` from one 128 rows to the next.
  swizzled,
};

inline constexpr int kTableGroup = 64;
inline constexpr int kSwizzleRows = 128;
inline constexpr int kSwizzleColumns = 4;

/// One entry for each block of a stack of matrices, or none at all.
template <class Entries, class Void>
struct BlockTable {
  using Value = typename Entries::Value;

  /// The block extent along an axis that has a single block. The stride there is zero.
  static constexpr int64_t kUndivided = std::numeric_limits<int64_t>::max();

  Void* data = nullptr;
  Strides strides;
  int64_t block_rows = kUndivided;
  int64_t block_columns = kUndivided;
  Entries entries;
  TableOrder order = TableOrder::strided;

  BlockTable() = default;

  template <class ViewVoid>
  BlockTable(const BasicView<ViewVoid>& view, const Block& block, Entries entries = {})
      : data(view.data),
        strides{view.shape.batch > 1 ? view.strides.batch : 0,
                view.shape.rows > 1 ? view.strides.row : 0,
                view.shape.columns > 1 ? view.strides.column : 0},
        block_rows(view.shape.rows > 1 ? block.rows : kUndivided),
        block_columns(view.shape.columns > 1 ? block.columns : kUndivided),
        entries(entries),
        row_shift_(shift_for(block_rows)),
        column_shift_(shift_for(block_columns)),
        present_(view.shape.count() > 0) {}

  template <class ViewVoid>
  BlockTable(const std::optional<BasicView<ViewVoid>>& view, const Block& block,
             Entries entries = {})
      : BlockTable(view ? BlockTable(*view, block, entries) : BlockTable()) {}

  /// Says that the entries lie in another order, with `columns` to a row, padding included.
  void reorder(TableOrder other, int64_t columns) {
    order = other;
    strides = other == TableOrder::grouped
                  ? Strides{0, columns * kTableGroup, kTableGroup}
                  : Strides{0, round_up(columns, kSwizzleColumns) * kSwizzleRows, 0};
  }

  /// True from the moment that a call is planned, when `data` may still be null.
  [[nodiscard]] TB_HD bool present() const { return present_; }
  [[nodiscard]] TB_HD bool varies_along_rows() const { return block_columns != kUndivided; }

  [[nodiscard]] TB_HD int64_t block_row(int64_t row) const {
    return index(row, block_rows, row_shift_);
  }
  [[nodiscard]] TB_HD int64_t block_column(int64_t column) const {
    return index(column, block_columns, column_shift_);
  }

  /// The index of an entry is the sum of these two, and of its batch's share.
  [[nodiscard]] TB_HD int64_t row_offset(uint64_t row) const {
    if (order == TableOrder::strided) return row * strides.row;
    if (order == TableOrder::grouped) return row / kTableGroup * strides.row + row % kTableGroup;
    return row / kSwizzleRows * strides.row + (row % 32 * 4 + row / 32 % 4) * kSwizzleColumns;
  }
  [[nodiscard]] TB_HD int64_t column_offset(uint64_t column) const {
    if (order != TableOrder::swizzled) return column * strides.column;
    return column / kSwizzleColumns * (kSwizzleRows * kSwizzleColumns) + column % kSwizzleColumns;
  }
  [[nodiscard]] TB_HD int64_t offset(const Position& block) const {
    return block.batch * strides.batch + row_offset(block.row) + column_offset(block.column);
  }

  /// By the block's position among the blocks.
  [[nodiscard]] TB_HD Void* address(const Position& block) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const uint8_t, uint8_t>;
    return static_cast<Byte*>(data) + offset(block) * entries.bytes();
  }
  /// Drops the entries before those of `row`, which must be the first row of its blocks.
  void start_at(const Position& row) {
    if (present()) data = address({row.batch, block_row(row.row), 0});
  }
  [[nodiscard]] TB_HD Value of_block(const Position& block) const {
    return entries.load(data, offset(block));
  }
  TB_HD void set(const Position& block, Value value) const {
    entries.store(data, offset(block), value);
  }

  /// By the position of any element in the block.
  [[nodiscard]] TB_HD Value at(const Position& element, Value absent) const {
    if (!present_) return absent;
    return of_block({element.batch, block_row(element.row), block_column(element.column)});
  }

 private:
  static constexpr int8_t kUndividedShift = 63;
  static constexpr int8_t kNoShift = -1;

  /// Nearly every block's extent is a power of two, and a GPU has no integer division.
  static int8_t shift_for(int64_t extent) {
    if (extent == kUndivided) return kUndividedShift;
    const auto bits = static_cast<uint64_t>(extent);
    return std::has_single_bit(bits) ? static_cast<int8_t>(std::countr_zero(bits)) : kNoShift;
  }

  TB_HD static int64_t index(int64_t coordinate, int64_t extent, int8_t shift) {
    return shift == kNoShift ? coordinate / extent : coordinate >> shift;
  }

  int8_t row_shift_ = kUndividedShift;
  int8_t column_shift_ = kUndividedShift;
  bool present_ = false;
};

using ScaleTable = BlockTable<ScaleEntries, const void>;
using ZeroPointTable = BlockTable<ZeroPointEntries, const void>;

}  // namespace tightbit
