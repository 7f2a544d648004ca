// One token of 16-bit floats as two of INT8, its high limbs and its low ones: see LimbChunk.
#pragma once

#include <span>

#include "base/arena.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

class LimbToken {
 public:
  /// Only takes its memory. `floats` must outlive it.
  LimbToken(const Matmul& floats, Arena& arena);

  /// Returns the number of outliers.
  [[nodiscard]] int64_t fill(const Kernels& kernels) const;

  /// The product of the limbs. The true accumulators are those of both its tokens and of the
  /// outliers.
  [[nodiscard]] const Matmul& limbs() const { return limbs_; }

  /// Those of the chunk that starts at `column`, counted from there.
  [[nodiscard]] std::span<const Outlier> outliers(int64_t column) const {
    const LimbChunk& chunk = chunks_[column / kLimbColumns];
    return {chunk.outliers, static_cast<std::size_t>(chunk.outlier_count)};
  }

 private:
  const Matmul& floats_;
  int64_t count_;
  LimbChunk* chunks_;
  /// [digit][chunk][kLimbColumns]
  uint8_t* codes_;
  /// [digit][chunk]
  float* scales_;
  Matmul limbs_;
};

}  // namespace tightbit::cpu
