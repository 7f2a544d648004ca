// The checks that the ops of a decoder layer share.
#pragma once

#include "backend/decoder.h"
#include "ops/validate.h"

namespace tightbit::ops {

inline void check_rows(const Validator& check, const char* name, const View& view, DType dtype,
                       const Shape& shape) {
  check.view("", name, view, dtype, shape);
  check.require(has_contiguous_rows(view), "the rows of ", name,
                " must be contiguous, got strides ", view.strides);
}

inline void check_matrix(const Validator& check, const View& x) {
  check.floats("x", x);
  check_rows(check, "x", x, x.dtype, {1, x.shape.rows, x.shape.columns});
}

inline void check_output(const Validator& check, const char* name, const MutableView& out,
                         DType dtype, const Shape& shape) {
  check_rows(check, name, out, dtype, shape);
  check.writable(name, out);
}

inline RowNorm check_norm(const Validator& check, const char* name, const std::optional<Norm>& norm,
                          DType dtype, int64_t columns) {
  if (!norm) return {};
  check_rows(check, name, norm->weight, dtype, {1, 1, columns});
  check.require(norm->epsilon >= 0.0F && is_finite(norm->epsilon),
                "eps must be finite and not negative, got ", norm->epsilon);
  check.require(is_finite(norm->weight_offset), "weight_offset must be finite, got ",
                norm->weight_offset);
  const float per_column = 1.0F / static_cast<float>(max_of<int64_t>(columns, 1));
  return {norm->weight.data, norm->weight_offset, {per_column, norm->epsilon}};
}

}  // namespace tightbit::ops
