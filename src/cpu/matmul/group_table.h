// A group's entries in the weight's tables.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "cpu/matmul/partition.h"

namespace tightbit::cpu {

template <class T>
using PerChannel = std::array<T, kGroupChannels>;

/// Reads a table as floats, kGroupChannels at a time. An absent table holds scales of one, or zero
/// points of zero. Channels that the weight lacks get some finite value, or another's.
template <class Entries>
class GroupTable {
 public:
  GroupTable(const BlockTable<Entries, const void>& table, const ChannelGroup& group,
             const Kernels& kernels)
      : table_(table), kernels_(kernels), first_row_(table.block_row(group.first)) {
    const bool is_dense = table.order == TableOrder::strided && table.block_rows == 1 &&
                          table.strides.row == 1 && group.channels == kGroupChannels;
    if (!table.present() || first_row_ == table.block_row(group.first + group.channels - 1)) {
      spread_ = Spread::shared;
    } else if (table.order == TableOrder::grouped || is_dense) {
      spread_ = Spread::adjacent;
    }
    const bool may_gather = spread_ == Spread::scattered || table.entries.bytes() == 1;
    if (table.present() && table.order != TableOrder::grouped && may_gather) {
      for (int c = 0; c < kGroupChannels; ++c) {
        rows_[c] = table.row_offset(table.block_row(group.first + min_of(c, group.channels - 1)));
      }
    }
  }

  [[nodiscard]] bool varies_along_rows() const { return table_.varies_along_rows(); }

  /// The entries in one column of blocks.
  void read(int64_t block, float* out) const {
    if (spread_ == Spread::adjacent)
      return widen(address(first_row_, block), kGroupChannels, out, out);
    if (spread_ == Spread::shared) {
      const auto entry = table_.present() ? table_.of_block({0, first_row_, block}) : kIsScale;
      return void(std::fill_n(out, kGroupChannels, static_cast<float>(entry)));
    }
    if (table_.entries.bytes() == 1) return gather<uint8_t>(block, out);
    if (table_.entries.bytes() == 2) return gather<uint16_t>(block, out);
    gather<typename Entries::Value>(block, out);
  }

  /// Those of each segment of a chunk, which starts at `column` and has `columns`. Those of the
  /// chunk that starts at `next` are prefetched, if they lie together.
  void read_segments(int64_t column, int columns, int segment_columns, const Position& next,
                     float* out) const {
    if (table_.present() && table_.order == TableOrder::grouped) {
      const int64_t first = table_.block_column(column);
      const auto blocks = static_cast<int>(table_.block_column(column + columns - 1) + 1 - first);
      widen(address(first_row_, first), blocks * kGroupChannels, out, address_of(next));
      // Where blocks have several segments, each is copied to its own, from the last one back.
      for (int i = ceil_div(columns, segment_columns) - 1; i > 0; --i) {
        const int64_t block = table_.block_column(column + i * segment_columns) - first;
        if (block == i) break;
        std::memcpy(out + i * kGroupChannels, out + block * kGroupChannels,
                    kGroupChannels * sizeof(float));
      }
      return;
    }
    for (int64_t i = 0, last = -1; i < columns; i += segment_columns, out += kGroupChannels) {
      const int64_t block = table_.block_column(column + i);
      if (block == last) {
        std::memcpy(out, out - kGroupChannels, kGroupChannels * sizeof(float));
      } else {
        read(block, out);
      }
      last = block;
    }
  }

  /// The one-byte entries of some columns of blocks, [block][kGroupChannels]: where they lie, or
  /// else gathered into `buffer`.
  const uint8_t* codes(int64_t first, int blocks, uint8_t* buffer) const {
    if (table_.order == TableOrder::grouped)
      return static_cast<const uint8_t*>(address(first_row_, first));
    for (int i = 0; i < blocks; ++i) gather_entries(first + i, buffer + i * kGroupChannels);
    return buffer;
  }

  /// Where the entries of a chunk lie, or start.
  [[nodiscard]] const void* address_of(const Position& chunk) const {
    return address(table_.block_row(chunk.row), table_.block_column(chunk.column));
  }

  [[nodiscard]] int64_t block_of(int64_t column) const { return table_.block_column(column); }

 private:
  static constexpr bool kIsScale = std::is_same_v<Entries, ScaleEntries>;
  /// Where the channels' entries lie.
  enum class Spread : uint8_t { shared, adjacent, scattered };

  [[nodiscard]] const void* address(int64_t row, int64_t block) const {
    return table_.address({0, row, block});
  }

  template <class Entry>
  void gather_entries(int64_t block, Entry* __restrict out) const {
    const Entry* column = static_cast<const Entry*>(table_.data) + table_.column_offset(block);
    for (int c = 0; c < kGroupChannels; ++c) out[c] = column[rows_[c]];
  }

  template <class Entry>
  void gather(int64_t block, float* out) const {
    PerChannel<Entry> entries;
    gather_entries(block, entries.data());
    widen(entries.data(), kGroupChannels, out, out);
  }

  void widen(const void* entries, int count, float* out, const void* ahead) const {
    if constexpr (kIsScale) {
      kernels_.of(table_.entries).widen(entries, count, out, ahead);
    } else {
      for (int i = 0; i < count * table_.entries.bytes(); i += kLineBytes)
        __builtin_prefetch(static_cast<const std::byte*>(ahead) + i);
      kernels_.widen_zero_points(table_.entries, entries, count, out);
    }
  }

  const BlockTable<Entries, const void>& table_;
  const Kernels& kernels_;
  int64_t first_row_;
  Spread spread_ = Spread::scattered;
  /// Set only if entries are gathered.
  PerChannel<int64_t> rows_;
};

}  // namespace tightbit::cpu
