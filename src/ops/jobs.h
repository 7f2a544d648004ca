// Validated arguments to the jobs that back ends take.
#pragma once

#include "backend/conversion.h"

namespace tightbit::ops {

inline Encode encode_job(const View& x, const Format& format, const StaticScales& scales,
                         const MutableView& data) {
  return {format.id, x, data, {scales.scale, scales.block}, {scales.zero_point, scales.block}};
}

inline Quantize quantize_job(const View& x, const MutableQuantizedView& out, ScalePolicy policy) {
  const auto extent = [](int64_t block, int64_t axis) {
    return block == Block::kWhole ? axis : min_of(block, axis);
  };
  policy.symmetric = !out.zero_point;
  return {
      .format = out.format->id,
      .x = x,
      .codes = out.data,
      .scale = {out.scale, out.block},
      .zero_point = {out.zero_point, out.block},
      .policy = policy,
      .blocks = out.scale.shape,
      .block = {out.block == Block::tensor() ? x.shape.batch : 1,
                extent(out.block.rows, x.shape.rows), extent(out.block.columns, x.shape.columns)},
      .encode = encode_job(x, *out.format, {out.block, out.scale, out.zero_point}, out.data),
  };
}

}  // namespace tightbit::ops
