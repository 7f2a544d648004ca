// How the conversion kernels spread a stack of matrices over threads.
//
// The unit is a chunk: 8 neighbouring elements of a row, which is one 16-byte access for 16-bit
// floats. Neighbouring threads take neighbouring chunks, and each thread takes several of one row,
// so that all its loads are in flight before it needs the first.
#pragma once

#include "base/views.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {

inline constexpr int kChunk = 8;

/// The least power of two that is at least `count`, or `limit` if that is less.
inline int power_of_two_for(int64_t count, int limit) {
  int size = 1;
  while (size < count && size < limit) size *= 2;
  return size;
}

/// Cuts a shape into tiles, each of which one CTA covers at once.
class Walk {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kChunksPerThread = 4;

  explicit Walk(const Shape& shape)
      : shape_(shape),
        row_threads_(
            power_of_two_for(ceil_div(shape.columns, kChunk * kChunksPerThread), kThreads)),
        column_tiles_(ceil_div(shape.columns, row_threads_ * kChunk * kChunksPerThread)) {}

  [[nodiscard]] TB_HD int64_t tiles() const {
    return ceil_div(shape_.batch * shape_.rows, kThreads / row_threads_) * column_tiles_;
  }
  [[nodiscard]] Grid grid() const { return {tiles(), dim3(row_threads_, kThreads / row_threads_)}; }

  /// This thread's first chunk in a tile. Below the last row, its column is beyond the row's end.
  [[nodiscard]] TB_DEVICE Position start(int64_t tile) const {
    const int64_t row_tile = column_tiles_ == 1 ? tile : tile / column_tiles_;
    const int64_t row = row_tile * blockDim.y + threadIdx.y;
    if (row >= shape_.batch * shape_.rows) return {0, 0, shape_.columns};
    Position at = row_position(shape_, row);
    at.column =
        (tile - row_tile * column_tiles_) * kChunksPerThread * step() + threadIdx.x * kChunk;
    return at;
  }

  /// Its `index`th chunk there.
  [[nodiscard]] TB_DEVICE Position chunk(const Position& start, int index) const {
    return {start.batch, start.row, start.column + index * step()};
  }

  /// Calls `body` for each of its elements there, one at a time.
  template <class Body>
  TB_DEVICE void for_each_element(int64_t tile, const Body& body) const {
    const Position first = start(tile);
#pragma unroll 1
    for (int i = 0; i < kChunksPerThread * kChunk; ++i) {
      Position at = chunk(first, i / kChunk);
      at.column += i % kChunk;
      if (at.column < shape_.columns) body(at);
    }
  }

 private:
  [[nodiscard]] TB_DEVICE int step() const { return row_threads_ * kChunk; }

  Shape shape_;
  int row_threads_;
  int64_t column_tiles_;
};

/// How many elements of the chunk that starts at `column` lie within a row of `columns`.
TB_DEVICE int chunk_length(int64_t column, int64_t columns) {
  return static_cast<int>(clamped<int64_t>(columns - column, 0, kChunk));
}

/// The bits of one chunk, the first element lowest.
template <class T>
struct alignas(min_of<int>(kChunk * sizeof(T), 16)) Chunk {
  using Element = T;
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = kChunk / kPerWord;
  static constexpr int kBits = 8 * sizeof(T);

  uint32_t words[kWords];

  /// Reads a whole chunk of neighbours at any alignment, and nothing outside it.
  TB_DEVICE static Chunk load_unaligned(const T* from) {
    static_assert(sizeof(T) >= 2);
    Chunk chunk;
    const bool is_odd = !is_aligned(from, sizeof(uint32_t));
    const auto* whole_words = reinterpret_cast<const uint32_t*>(from + (is_odd ? 1 : 0));
    uint32_t before = sizeof(T) == 2 && is_odd ? uint32_t{from[0]} << 16 : 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const bool is_half = sizeof(T) == 2 && is_odd && i == kWords - 1;
      const uint32_t word = is_half ? from[kChunk - 1] : whole_words[i];
      chunk.words[i] = sizeof(T) == 2 ? __funnelshift_l(before, word, is_odd ? 16 : 0) : word;
      before = word;
    }
    return chunk;
  }

  /// Reads `length` elements, and fills up with zeros.
  TB_DEVICE static Chunk load(const T* from, int64_t stride, int length) {
    if (is_whole(from, stride, length)) return *reinterpret_cast<const Chunk*>(from);
    if constexpr (sizeof(T) == 2) {
      if (length == kChunk && stride == 1) return load_unaligned(from);
    }
    Chunk chunk{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i, from += stride) {
      if (i < length) chunk.words[i / kPerWord] |= uint32_t{*from} << (i % kPerWord * kBits);
    }
    return chunk;
  }

  TB_DEVICE void store(T* to, int64_t stride, int length) const {
    if (is_whole(to, stride, length)) {
      *reinterpret_cast<Chunk*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i, to += stride) {
      if (i < length) *to = static_cast<T>(words[i / kPerWord] >> (i % kPerWord * kBits));
    }
  }

  /// The same, for the chunk at `at` in a view.
  TB_DEVICE static Chunk load(const View& view, const Position& at) {
    return load(element<T>(view, at), view.strides.column,
                chunk_length(at.column, view.shape.columns));
  }
  TB_DEVICE void store(const MutableView& view, const Position& at) const {
    store(element<T>(view, at), view.strides.column, chunk_length(at.column, view.shape.columns));
  }

 private:
  TB_DEVICE static bool is_whole(const T* first, int64_t stride, int length) {
    return length == kChunk && stride == 1 && is_aligned(first, alignof(Chunk));
  }
};

}  // namespace tightbit::cuda
