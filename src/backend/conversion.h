// Conversions as a back end receives them: validated, and with their tables resolved.
#pragma once

#include "formats/block_table.h"
#include "formats/scaling.h"

namespace tightbit {

/// Floats to codes under known scales. With no scale table it is a cast.
struct Encode {
  int format = 0;
  View x;
  MutableView codes;
  ScaleTable scale;
  ZeroPointTable zero_point;
  ScaleTable global_scale;

  /// What values are divided by. Under a given scale of zero, zeros stay zeros and not NaN.
  TB_HD static float divisor(float scale, float global_scale) {
    const float product = scale * global_scale;
    return product == 0.0F ? float_of(bits_of(product) | 1U) : product;
  }

  /// Its scale is the divisor.
  [[nodiscard]] TB_HD Scaling scaling(const Position& at) const {
    return {divisor(scale.at(at, 1.0F), global_scale.at(at, 1.0F)), zero_point.at(at, 0)};
  }
};

/// The elements that share one scale.
struct Region {
  Position first;
  Shape shape;
};

/// Floats to codes and scales. `x` may be empty while there are still scales to write. GGUF's
/// formats have no tables.
struct Quantize {
  int format = 0;
  View x;
  MutableView codes;
  BlockTable<ScaleEntries, void> scale;
  BlockTable<ZeroPointEntries, void> zero_point;
  /// If set, the global scale is chosen first and written here, where `encode.global_scale` reads
  /// it.
  float* new_global_scale = nullptr;
  ScalePolicy policy;
  /// The number of blocks along each axis, and the extents of a full one (at most those of `x`).
  Shape blocks;
  Shape block;
  /// The second half of the job, for a back end that writes all the scales first.
  Encode encode;

  /// Blocks are numbered in row-major order.
  [[nodiscard]] TB_HD Position block_position(int64_t index) const {
    Position at = row_position(blocks, blocks.columns == 1 ? index : index / blocks.columns);
    at.column = index - (at.batch * blocks.rows + at.row) * blocks.columns;
    return at;
  }

  [[nodiscard]] TB_HD Region region(const Position& at) const {
    const Position first{at.batch, at.row * block.rows, at.column * block.columns};
    return {first,
            {block.batch, min_of(block.rows, x.shape.rows - first.row),
             min_of(block.columns, x.shape.columns - first.column)}};
  }

  TB_HD void store(const Position& at, const Scaling& scaling) const {
    scale.set(at, scaling.scale);
    if (zero_point.present()) zero_point.set(at, scaling.zero_point);
  }
};

/// Codes to floats. Absent tables count as a scale of one and a zero point of zero.
struct Dequantize {
  int format = 0;
  View codes;
  MutableView out;
  ScaleTable scale;
  ZeroPointTable zero_point;
  ScaleTable global_scale;

  [[nodiscard]] TB_HD Scaling scaling(const Position& at) const {
    return {scale.at(at, 1.0F), zero_point.at(at, 0)};
  }
};

}  // namespace tightbit
