#pragma once

#include <cuda.h>

#include "backend/matmul.h"

namespace tightbit::cuda {

/// TMA needs rows that start at multiples of this many bytes.
inline constexpr int kTensorMapAlignment = 16;

/// Equal matrices, a number of bytes apart. Unless there are none, their map has one more axis.
struct MatrixStack {
  int count = 0;
  int64_t stride = 0;
};

struct ByteMatrix {
  const void* data;
  int64_t rows;
  int64_t row_bytes;
  int64_t stride;
  MatrixStack stack;
};

/// A box is the piece that one copy moves. Whatever a load finds outside the matrix is zero.
struct Box {
  int rows;
  int row_bytes;
  /// Rows of 32, 64 or 128 bytes, permuted in shared memory as `swizzled` describes. Otherwise they
  /// have up to 2048 bytes, and places along them count in kPlainBoxElement bytes.
  bool swizzled = true;
};

inline constexpr int kPlainBoxElement = 8;

CUtensorMap tensor_map(const ByteMatrix& matrix, const Box& box);

/// A map whose rows are cut into lines of `line_bytes`, at most 2048, so that a box can be many
/// lines long. It lands unswizzled.
CUtensorMap line_map(const ByteMatrix& matrix, int line_bytes, const Box& box);

inline CUtensorMap tensor_map(const Operand& operand, int64_t rows, int64_t k, const Box& box,
                              const MatrixStack& stack = {}) {
  return tensor_map({operand.data, rows, operand.row_bytes(k), operand.stride, stack}, box);
}

}  // namespace tightbit::cuda
