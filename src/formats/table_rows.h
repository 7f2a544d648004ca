// The part of a table that belongs to the later rows of its tensor.
#pragma once

#include <type_traits>

#include "formats/block_table.h"

namespace tightbit {

/// Makes the table start at the entries of `row`, which must be the first row of its blocks.
template <class Entries, class Void>
void start_at(BlockTable<Entries, Void>& table, const Position& row) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (!table.present()) return;
  table.data = static_cast<Byte*>(table.data) +
               table.offset({row.batch, table.block_row(row.row), 0}) * table.entries.bytes();
}

}  // namespace tightbit
