// The scales that multiply the per-K-tile accumulators of one K tile.
#pragma once

#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda {

/// A row's first block scale, or null if there are none. Rows past the last read the last's.
TB_DEVICE const float* first_block_scale(const ScaleTable& table, int64_t row, int64_t rows) {
  if (!applies_to_accumulators(table)) return nullptr;
  return static_cast<const float*>(table.data) +
         table.block_row(min_of(row, rows - 1)) * table.strides.row;
}

/// From there to the scale of a K tile.
TB_DEVICE int64_t block_scale_offset(const ScaleTable& table, uint32_t k_tile) {
  if (table.block_columns > kTileK && table.present()) {
    k_tile /= static_cast<uint32_t>(table.block_columns) / kTileK;
  }
  return k_tile * table.strides.column;
}

/// One thread's share in copying a tile's block scales to shared memory, a K tile at a time.
/// They lie there as one float for each channel, then one for each token.
template <int Threads, int MaxRows>
class BlockScaleLoader {
 public:
  BlockScaleLoader() = default;
  /// Without `with_tokens`, x counts as having no block scales.
  TB_DEVICE BlockScaleLoader(const Matmul& product, const Tile& tile, bool with_tokens = true)
      : channels_(tile.channels), rows_(tile.channels + tile.tokens) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = row_of(i);
      first_[i] =
          row < channels_
              ? first_block_scale(product.w.block_scale, tile.first_channel + row, product.n)
              : first_block_scale(product.x.block_scale, tile.first_token + row - channels_,
                                  product.m);
      if (row >= channels_ && !with_tokens) first_[i] = nullptr;
    }
  }

  /// An operand without block scales has ones, which are written once.
  TB_DEVICE void fill_absent(float* scales) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (row_of(i) < rows_ && first_[i] == nullptr) scales[row_of(i)] = 1.0F;
    }
  }

  TB_DEVICE void start_copies(const Matmul& product, int k_tile, float* scales) const {
    const int64_t w_offset = block_scale_offset(product.w.block_scale, k_tile);
    const int64_t x_offset = block_scale_offset(product.x.block_scale, k_tile);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = row_of(i);
      if (row >= rows_ || first_[i] == nullptr) continue;
      ptx::cp_async(scales + row, first_[i] + (row < channels_ ? w_offset : x_offset));
    }
  }

 private:
  static constexpr int kEach = ceil_div(MaxRows, Threads);

  TB_DEVICE static int row_of(int i) { return i * Threads + threadIdx.x % Threads; }

  int channels_;
  int rows_;
  const float* first_[kEach];
};

/// acc += tile_acc * (channel scale * token scale), for a warp whose rows are channels. `of_rows`
/// is for the lane's two, and `token_scales` starts at the warp's first column.
template <class MmaAccumulator, int Count>
TB_DEVICE void add_scaled(float (&acc)[Count], const MmaAccumulator (&tile_acc)[Count],
                          float2 of_rows, const float* token_scales) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const float2 of_column = *reinterpret_cast<const float2*>(token_scales + accumulator_column(i));
    const float row_scale = i / 2 % 2 == 0 ? of_rows.x : of_rows.y;
    acc[i] = fmaf(static_cast<float>(tile_acc[i]), row_scale * of_column.x, acc[i]);
    acc[i + 1] = fmaf(static_cast<float>(tile_acc[i + 1]), row_scale * of_column.y, acc[i + 1]);
  }
}

/// The same, where `channel_scales` starts at the warp's first row.
template <class MmaAccumulator, int Count>
TB_DEVICE void add_scaled(float (&acc)[Count], const MmaAccumulator (&tile_acc)[Count],
                          const float* channel_scales, const float* token_scales) {
  const float2 of_rows{channel_scales[accumulator_row(0)], channel_scales[accumulator_row(2)]};
  add_scaled(acc, tile_acc, of_rows, token_scales);
}

}  // namespace tightbit::cuda
