// The fused producers' inner loops, as a table with one copy for each instruction set.
#pragma once

#include "backend/producer.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

struct ProducerKernels {
  /// By DType: `reference::produce_row`, for views whose rows are contiguous.
  void (*rows[kFloatTypes])(const Production& job, const Position& row, float* values) = {};
};

}  // namespace tightbit::cpu
