// Scalar CPU kernels that take every format, block and stride: the fallback, and the definition of
// the bytes that faster kernels must give.
#pragma once

#include "backend/fused.h"

namespace tightbit::reference {

void copy(const View& from, const MutableView& to, const Executor& executor);
void encode(const Encode& job, const Executor& executor);
void quantize(const Quantize& job, const Executor& executor);
void dequantize(const Dequantize& job, const Executor& executor);
void sum_rows(const View& codes, int32_t* sums, const Executor& executor);
void pack_codes(const Reorder& job, const Executor& executor);
void unpack_codes(const Reorder& job, const Executor& executor);
/// Writes the values of the row that starts at `row`, and its new residual.
void fused_row(const FusedOp& job, const Position& row, float* values);

extern const MatmulKernel kMatmul;

}  // namespace tightbit::reference
