// Several neighbouring chunks for one thread, from a view of any alignment.
//
// Such threads' addresses lie far apart, so the cache serves each load slowly, and few wide ones
// beat many narrow ones. The thread reads the aligned pieces that cover its run, and shifts them.
#pragma once

#include "cuda/convert/walk.cuh"
#include "cuda/ptx/arithmetic.cuh"

namespace tightbit::cuda {

class RunReader {
 public:
  explicit RunReader(const View& view) {
    const auto& [batch, rows, columns] = view.shape;
    if (view.strides.column != 1 || view.strides.row < 0 || view.strides.batch < 0) return;
    begin_ = reinterpret_cast<uintptr_t>(view.data);
    end_ = begin_ + offset_of(view.strides, {batch - 1, rows - 1, columns}) * size_of(view.dtype);
  }

  /// What it gives beyond the end of the row is arbitrary. It reads nothing before the view's first
  /// element or after its last.
  template <class T, int Count>
  TB_DEVICE void load(const View& view, const Position& first, Chunk<T> (&chunks)[Count]) const {
    constexpr int kWords = Count * Chunk<T>::kWords;
    constexpr int kPieces = kWords / 4 + 1;
    const auto address = reinterpret_cast<uintptr_t>(element<T>(view, first));
    const uint32_t lead = address % sizeof(uint4);
    if (address - lead < begin_ || address - lead + kPieces * sizeof(uint4) > end_) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        chunks[i] = Chunk<T>::load(view, {first.batch, first.row, first.column + i * kChunk});
      return;
    }
    const auto* pieces = reinterpret_cast<const uint4*>(
        reinterpret_cast<const uint8_t*>(element<T>(view, first)) - lead);
    uint32_t words[4 * kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 piece = pieces[i];
      words[4 * i] = piece.x;
      words[4 * i + 1] = piece.y;
      words[4 * i + 2] = piece.z;
      words[4 * i + 3] = piece.w;
    }
    skip<2>(words, (lead & 8) != 0);
    skip<1>(words, (lead & 4) != 0);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      chunks[i / Chunk<T>::kWords].words[i % Chunk<T>::kWords] =
          sizeof(T) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], lead * 8);
    }
  }

 private:
  template <int Step, int Count>
  TB_DEVICE static void skip(uint32_t (&words)[Count], bool wanted) {
#pragma unroll
    for (int i = 0; i + Step < Count; ++i)
      words[i] = ptx::select(wanted, words[i + Step], words[i]);
  }

  // Both are zero if rows are not contiguous.
  uintptr_t begin_ = 0;
  uintptr_t end_ = 0;
};

}  // namespace tightbit::cuda
