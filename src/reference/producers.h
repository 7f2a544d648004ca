// The fused producers' values, for any strides: the definition that faster kernels must match.
#pragma once

#include "backend/producer.h"

namespace tightbit::reference {

/// Writes the values of the row that starts at `row`, and its new residual.
void produce_row(const Production& job, const Position& row, float* values);

}  // namespace tightbit::reference
