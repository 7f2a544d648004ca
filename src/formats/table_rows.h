// The part of a table that belongs to the later rows of its tensor.
#pragma once

#include "formats/block_table.h"

namespace tightbit {

/// Makes the table start at the entries of `row`, which must be the first row of its blocks.
template <class Entries, class Void>
void start_at(BlockTable<Entries, Void>& table, const Position& row) {
  if (table.present()) table.data = table.address({row.batch, table.block_row(row.row), 0});
}

}  // namespace tightbit
