// The fused ops' values.
#include "reference/elements.h"
#include "reference/kernels.h"

namespace tightbit::reference {
namespace {

float rounded(const FusedOp& job, float value) {
  return visit_float(job.x.dtype, [&]<class T>(T) { return T::widen(T::narrow(value)); });
}

float product(const FusedOp& job, float value, float factor) {
  return job.rounds_product ? rounded(job, rounded(job, value) * factor) : value * factor;
}

/// The sum of `count` leaves, a power of two.
// NOLINTNEXTLINE(misc-no-recursion): a segment's tree is 13 deep.
float sum_leaves(std::span<const float> row, float shrink, int64_t first, int64_t count) {
  const int64_t column = first / squares::kLeaves * squares::kBlock + first % squares::kLeaves;
  if (column >= std::ssize(row)) return 0.0F;
  if (count > 1) {
    return sum_leaves(row, shrink, first, count / 2) +
           sum_leaves(row, shrink, first + count / 2, count / 2);
  }
  float sum = 0.0F;
  const int64_t end = min_of<int64_t>(column + squares::kBlock, std::ssize(row));
  for (int64_t i = column; i < end; i += squares::kLeaves)
    sum = ScalarMath::fma(row[i] * shrink, row[i] * shrink, sum);
  return sum;
}

float sum_squares(std::span<const float> row, float shrink) {
  float sum = 0.0F;
  for (int64_t first = 0; first < std::ssize(row); first += squares::kSegment) {
    sum += sum_leaves(row.subspan(first), shrink, 0, squares::kSegment / squares::kLeafValues);
  }
  return sum;
}

void normalize(const FusedOp& job, Position at, std::span<float> row) {
  for (float& value : row) {
    value = float_at(job.x, at);
    if (job.adds_residual) {
      value += float_at(job.other, at);
      const MutableView& out = job.new_residual;
      store_float(out.data, out.dtype, offset_of(out.strides, at), value);
      if (job.rounds_sum) value = rounded(job, value);
    }
    ++at.column;
  }
  const float factor =
      job.inverse_rms.factor([&](float shrink) { return sum_squares(row, shrink); });
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    row[i] = product(job, row[i] * factor, float_at(job.weight, {0, 0, i}));
  }
}

}  // namespace

void fused_row(const FusedOp& job, const Position& row, float* values) {
  const int64_t columns = job.x.shape.columns;
  if (job.kind == FusedOp::Kind::rms_norm) return normalize(job, row, {values, values + columns});
  for (Position at = row; at.column < columns; ++at.column) {
    values[at.column] =
        product(job, silu<ScalarMath>(float_at(job.x, at)), float_at(job.other, at));
  }
}

}  // namespace tightbit::reference
