// Between row-major codes and a panel. A run is as wide as a lane, so both ways are transposes of
// squares of kLanes rows by kLanes runs.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace tightbit::cpu {

/// Each round rotates the bits of an element's (row, lane) index by one place.
template <class Isa>
TB_INLINE void transpose(typename Isa::Ints (&square)[Isa::kLanes]) {
  constexpr int kHalf = Isa::kLanes / 2;
  TB_UNROLL
  for (int round = 1; round < Isa::kLanes; round *= 2) {
    typename Isa::Ints zipped[Isa::kLanes];
    TB_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = Isa::zip_low(square[i], square[i + kHalf]);
      zipped[2 * i + 1] = Isa::zip_high(square[i], square[i + kHalf]);
    }
    TB_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) square[i] = zipped[i];
  }
}

/// The first `rows` rows, of `bytes` bytes, of a square in memory.
template <class Byte>
struct Square {
  Byte* data;
  int64_t stride;
  int64_t rows;
  int64_t bytes;
};

/// What `from` lacks counts as zero.
template <class Isa>
TB_INLINE void move_transposed(Square<const uint8_t> from, Square<uint8_t> to) {
  using Ints = typename Isa::Ints;
  if (min_of(from.rows, to.rows) >= Isa::kLanes && min_of(from.bytes, to.bytes) >= Isa::kBytes) {
    Ints square[Isa::kLanes];
    TB_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) square[i] = load<Ints>(from.data + i * from.stride);
    transpose<Isa>(square);
    TB_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) store(to.data + i * to.stride, square[i]);
    return;
  }
  Ints edge[Isa::kLanes] = {};
  for (int i = 0; i < min_of<int64_t>(from.rows, Isa::kLanes); ++i) {
    edge[i] = load_up_to<Ints>(from.data + i * from.stride, from.bytes);
  }
  transpose<Isa>(edge);
  for (int i = 0; i < min_of<int64_t>(to.rows, Isa::kLanes); ++i) {
    store_up_to(to.data + i * to.stride, edge[i], to.bytes);
  }
}

template <class Isa>
void pack_panel(const uint8_t* rows, int64_t stride, int count, int64_t bytes, uint8_t* panel) {
  for (int64_t byte = 0; byte < bytes; byte += Isa::kBytes) {
    const int64_t runs = ceil_div(bytes - byte, kRunBytes);
    for (int row = 0; row < kPanelChannels; row += Isa::kLanes) {
      move_transposed<Isa>(
          {rows + min_of(row, count - 1) * stride + byte, stride, count - row, bytes - byte},
          {panel + byte * kPanelChannels + row * kRunBytes, kLineBytes, runs, Isa::kBytes});
    }
  }
}

template <class Isa>
void unpack_panel(const uint8_t* panel, int count, int64_t bytes, uint8_t* rows, int64_t stride) {
  for (int64_t byte = 0; byte < bytes; byte += Isa::kBytes) {
    const int64_t runs = ceil_div(bytes - byte, kRunBytes);
    for (int row = 0; row < count; row += Isa::kLanes) {
      move_transposed<Isa>(
          {panel + byte * kPanelChannels + row * kRunBytes, kLineBytes, runs, Isa::kBytes},
          {rows + row * stride + byte, stride, count - row, bytes - byte});
    }
  }
}

}  // namespace tightbit::cpu
