// How the block scales of the W8A8 prefill kernel lie in shared memory, and how they get there.
//
// They have a pipeline of their own, with two stages of eight K tiles each. A stage of x's scales
// keeps the order of their table, so that TMA can load it:
//
//   by tokens   [token][K tile], in TMA's 32-byte swizzle: the halves of a token change places in
//               every other four tokens
//   by K tiles  [K tile][token]
//
// The weight's are [K tile][part of the tile].
#pragma once

#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/prefill/config.h"
#include "cuda/matmul/sm90/tensor_map.h"

namespace tightbit::cuda::prefill {

inline constexpr int kScaleStageTiles = 8;
inline constexpr int kScaleStages = 2;
inline constexpr int kScaleBytes = sizeof(float);

/// The swizzle repeats after this many bytes.
inline constexpr int kSwizzlePeriod = 256;

template <int Parts>
struct ScaleStages {
  float of_x[kScaleStages][kRows * kScaleStageTiles];
  float of_weight[kScaleStages][kScaleStageTiles * Parts];
  ptx::Mbarrier full[kScaleStages];
  /// Every lane arrives: `compute-sanitizer` reports a race if one does so for the others' reads.
  ptx::Mbarrier empty[kScaleStages];

  /// For an x without block scales. They are written once.
  TB_DEVICE void fill_with_ones(int thread, int threads) {
    for (auto& stage : of_x) {
      for (int i = thread; i < kRows * kScaleStageTiles; i += threads) stage[i] = 1.0F;
    }
  }
};

/// Where the scales of x come from.
struct ScaleRoute {
  static constexpr int kTokenBytes = kScaleStageTiles * kScaleBytes;

  /// Set if the route `has_map`. Otherwise a warp copies them one by one, which is slower.
  CUtensorMap map{};
  bool has_map = false;
  bool by_tokens = false;
  /// A scale is at `token_byte(token) ^ (k_tile * k_tile_bytes)` in its stage.
  uint32_t k_tile_bytes = 0;
  /// From there to the scale of the eighth token after it.
  uint32_t eight_tokens = 0;
  /// The K tiles that share a scale.
  FastDivisor x_tiles;
  FastDivisor weight_tiles;

  ScaleRoute() = default;
  explicit ScaleRoute(const Matmul& product)
      : x_tiles(product.x.block_scale.block_columns / kTileK),
        weight_tiles(product.w.block_scale.block_columns / kTileK) {
    const ScaleTable& table = product.x.block_scale;
    const int64_t k_tiles = ceil_div(product.k, kTileK);
    if (table.block_rows == 1 && table.strides.column == 1) {
      try_map(table, {product.m, k_tiles, table.strides.row}, {kRows, kTokenBytes});
      // Without a map, that order is copied with no check for the last token.
      by_tokens = has_map || product.m >= kRows;
    } else if (table.block_rows == 1 && table.strides.row == 1 && is_whole(product.m)) {
      // The last tile starts a whole tile before the last token, and its box must be aligned too.
      try_map(table, {k_tiles, product.m, table.strides.column},
              {kScaleStageTiles, kRows * kScaleBytes, /*swizzled=*/false});
    }
    k_tile_bytes = by_tokens ? kScaleBytes : kRows * kScaleBytes;
    eight_tokens = token_byte(8);
  }

  [[nodiscard]] TB_HD uint32_t token_byte(int token) const {
    return by_tokens ? token * kTokenBytes + token / 4 % 2 * (kTokenBytes / 2)
                     : token * kScaleBytes;
  }

 private:
  /// A table as it lies in memory, counted in scales.
  struct Lines {
    int64_t count;
    int64_t length;
    int64_t stride;
  };

  /// Whether that many scales keep TMA's alignment.
  static bool is_whole(int64_t scales) { return scales * kScaleBytes % kTensorMapAlignment == 0; }

  void try_map(const ScaleTable& table, const Lines& lines, const Box& box) {
    has_map = table.block_columns == kTileK && lines.stride >= lines.length &&
              is_whole(lines.stride) && is_aligned(table.data, kTensorMapAlignment);
    if (!has_map) return;
    map = tensor_map(
        {table.data, lines.count, lines.length * kScaleBytes, lines.stride * kScaleBytes}, box);
  }
};

}  // namespace tightbit::cuda::prefill
