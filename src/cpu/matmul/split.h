// One token of 16-bit floats as two of INT8: its high digits and its low ones.
#pragma once

#include <span>

#include "base/arena.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

class SplitToken {
 public:
  /// Only takes its memory. `floats` must outlive it.
  SplitToken(const Matmul& floats, Arena& arena);

  /// Returns the number of strays.
  [[nodiscard]] int64_t fill(const Kernels& kernels) const;

  /// The product of the digits. The true sums are those of both its tokens and of the strays.
  [[nodiscard]] const Matmul& digits() const { return digits_; }

  /// Those of the chunk that starts at `column`, counted from there.
  [[nodiscard]] std::span<const Stray> strays(int64_t column) const {
    const SplitChunk& chunk = chunks_[column / kSplitColumns];
    return {chunk.strays, static_cast<std::size_t>(chunk.stray_count)};
  }

 private:
  const Matmul& floats_;
  int64_t count_;
  SplitChunk* chunks_;
  /// [digit][chunk][kSplitColumns]
  uint8_t* codes_;
  /// [digit][chunk]
  float* scales_;
  Matmul digits_;
};

}  // namespace tightbit::cpu
