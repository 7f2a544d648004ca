// The fused ops' inner loops, as a table with one copy for each instruction set.
#pragma once

#include "backend/fused.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

struct FusedKernels {
  /// By DType: `reference::fused_row`, for views whose rows are contiguous.
  void (*rows[kFloatTypes])(const FusedOp& job, const Position& row, float* values) = {};
};

}  // namespace tightbit::cpu
