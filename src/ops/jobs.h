// Validated arguments to the jobs that back ends take.
#pragma once

#include "backend/conversion.h"
#include "formats/registry.h"

namespace tightbit::ops {

/// For a job whose type allows a write that this use of it does not make, or that the caller
/// allowed.
inline MutableView as_mutable(const View& view) {
  return {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device};
}

/// The dtype of the scales that are chosen for values of `dtype`: that one, where the format
/// allows.
inline DType scale_dtype_for(const Format& format, DType dtype) {
  return dtype == format.other_scale_dtype ? dtype : format.scale_dtype;
}

inline ScaleEntries scale_entries(const Format& format, DType dtype) {
  if (dtype == DType::float16) return {ScaleCoding::float16};
  if (dtype == DType::float32 && format.other_scale_dtype) return {ScaleCoding::float32};
  return {visit_format(format.id, []<class F>(F) { return F::kScaleCoding; })};
}

inline ZeroPointEntries zero_point_entries(const Format& format) {
  return {.in_bytes = format.zero_point_dtype == DType::uint8};
}

inline ScaleTable scale_table(const QuantizedView& q) {
  return {q.scale, q.block, scale_entries(*q.format, q.scale.dtype)};
}

inline ZeroPointTable zero_point_table(const QuantizedView& q) {
  return {q.zero_point, q.block, zero_point_entries(*q.format)};
}

/// Writes to the `data` of `q`.
inline Encode encode_job(const View& x, const QuantizedView& q) {
  return {.format = q.format->id,
          .x = x,
          .codes = as_mutable(q.data),
          .scale = scale_table(q),
          .zero_point = zero_point_table(q),
          .global_scale = {q.global_scale, Block::row()}};
}

inline Dequantize dequantize_job(const QuantizedView& q, const MutableView& out) {
  return {.format = q.format->id,
          .codes = q.data,
          .out = out,
          .scale = scale_table(q),
          .zero_point = zero_point_table(q),
          .global_scale = {q.global_scale, Block::row()}};
}

inline Quantize quantize_job(const View& x, const MutableQuantizedView& out, ScalePolicy policy,
                             bool keep_global_scale) {
  const auto extent = [](int64_t block, int64_t axis) {
    return block == Block::kWhole ? axis : min_of(block, axis);
  };
  policy.symmetric = !out.zero_point;
  policy.float16_scales = out.scale.dtype == DType::float16;
  return {
      .format = out.format->id,
      .x = x,
      .codes = out.data,
      .scale = {out.scale, out.block, scale_entries(*out.format, out.scale.dtype)},
      .zero_point = {out.zero_point, out.block, zero_point_entries(*out.format)},
      .new_global_scale = out.global_scale && !keep_global_scale
                              ? static_cast<float*>(out.global_scale->data)
                              : nullptr,
      .policy = policy,
      .blocks = scale_shape(out.block, x.shape),
      .block = {out.block == Block::tensor() ? x.shape.batch : 1,
                extent(out.block.rows, x.shape.rows), extent(out.block.columns, x.shape.columns)},
      .encode = encode_job(x, out),
  };
}

}  // namespace tightbit::ops
