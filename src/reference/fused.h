// The fused ops' values, for any strides: the definition that faster kernels must match.
#pragma once

#include "backend/fused.h"

namespace tightbit::reference {

/// Writes the values of the row that starts at `row`, and its new residual.
void fused_row(const FusedOp& job, const Position& row, float* values);

}  // namespace tightbit::reference
