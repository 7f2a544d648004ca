// Looking up the scale, or the zero point, that an element has.
#pragma once

#include <bit>
#include <limits>
#include <optional>

#include "base/views.h"
#include "tightbit/format.h"

namespace tightbit {

/// One T for each block of a stack of matrices, or none at all.
template <class T>
struct BlockTable {
  /// The block extent along an axis that has a single block. The stride there is zero.
  static constexpr int64_t kUndivided = std::numeric_limits<int64_t>::max();

  T* data = nullptr;
  Strides strides;
  int64_t block_rows = kUndivided;
  int64_t block_columns = kUndivided;

  BlockTable() = default;

  template <class Void>
  BlockTable(const BasicView<Void>& view, const Block& block)
      : data(static_cast<T*>(view.data)),
        strides{view.shape.batch > 1 ? view.strides.batch : 0,
                view.shape.rows > 1 ? view.strides.row : 0,
                view.shape.columns > 1 ? view.strides.column : 0},
        block_rows(view.shape.rows > 1 ? block.rows : kUndivided),
        block_columns(view.shape.columns > 1 ? block.columns : kUndivided),
        row_shift_(shift_for(block_rows)),
        column_shift_(shift_for(block_columns)),
        present_(view.shape.count() > 0) {}

  template <class Void>
  BlockTable(const std::optional<BasicView<Void>>& view, const Block& block)
      : BlockTable(view ? BlockTable(*view, block) : BlockTable()) {}

  /// True from the moment that a call is planned, when `data` may still be null.
  [[nodiscard]] TB_HD bool present() const { return present_; }
  [[nodiscard]] TB_HD bool varies_along_rows() const { return block_columns != kUndivided; }

  [[nodiscard]] TB_HD int64_t block_row(int64_t row) const {
    return index(row, block_rows, row_shift_);
  }
  [[nodiscard]] TB_HD int64_t block_column(int64_t column) const {
    return index(column, block_columns, column_shift_);
  }

  /// By the block's position among the blocks.
  [[nodiscard]] TB_HD T& of_block(const Position& block) const {
    return data[offset_of(strides, block)];
  }

  /// By the position of any element in the block.
  [[nodiscard]] TB_HD std::remove_const_t<T> at(const Position& element,
                                                std::remove_const_t<T> absent) const {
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

using ScaleTable = BlockTable<const float>;
using ZeroPointTable = BlockTable<const int32_t>;

}  // namespace tightbit
