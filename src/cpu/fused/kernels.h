// The inner loops of the fused ops and of `moe`, as a table with one copy for each instruction set.
#pragma once

#include "backend/experts.h"
#include "backend/fused.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

struct FusedKernels {
  /// By DType: `reference::fused_row`, for views whose rows are contiguous.
  void (*rows[kFloatTypes])(const FusedOp& job, const Position& row, float* values) = {};
  /// By the DType of `out`: one of its rows.
  void (*activate[kFloatTypes])(const Activate& job, int64_t row) = {};
  void (*combine[kFloatTypes])(const Combine& job, int64_t token) = {};
  void (*normalize[kFloatTypes])(const Normalize& job, int64_t row) = {};
  void (*rotate[kFloatTypes])(const Rotate& job, const Position& token) = {};
};

}  // namespace tightbit::cpu
