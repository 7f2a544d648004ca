// The prefill kernel's tile sizes and clusters.
//
// A tile has 128 "rows" from `wgmma`'s A operand and 64 to 256 "columns" from its B operand. Which
// of x and the weight is A is up to the mainloop. The CTAs of a cluster share their columns.
#pragma once

#include <span>
#include <vector>

#include "cuda/matmul/common/scheme.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::prefill {

inline constexpr int kRows = 128;
inline constexpr int kMaxCluster = 2;
/// Products with no more tokens than this are left to the decode kernel.
inline constexpr int kMaxDecodeTokens = 64;

/// Bands this tall keep the tiles in flight to a squarish patch, whose operands stay in L2.
constexpr Raster raster(bool tokens_are_rows) {
  return {.tokens_are_rows = tokens_are_rows, .band_rows = 2048, .shifts_last_tile = true};
}

/// A kernel's tile shapes, and which operand gives their rows.
struct Tiling {
  bool tokens_are_rows;
  std::span<const int> columns;
  /// The part of a tile's time that is the same for any width, as a number of columns.
  int fixed_columns;

  [[nodiscard]] MatmulConfig config(int tile_columns, int cluster) const {
    return {.tokens = tokens_are_rows ? kRows : tile_columns,
            .channels = tokens_are_rows ? tile_columns : kRows,
            .cluster = cluster};
  }

  [[nodiscard]] std::vector<MatmulConfig> candidates() const {
    std::vector<MatmulConfig> configs;
    for (const int tile_columns : columns) {
      for (const int cluster : {1, kMaxCluster}) configs.push_back(config(tile_columns, cluster));
    }
    return configs;
  }

  /// The fewest waves, weighed by a tile's time.
  [[nodiscard]] MatmulConfig choose(const Matmul& product, const Target& target) const {
    /// Below this, a tile waits for shared memory, and not for the tensor cores.
    constexpr int kFewestColumns = 104;
    const int64_t rows = tokens_are_rows ? product.m : product.n;
    // In pairs, an odd number of tiles leaves a CTA with nothing new to do.
    constexpr int kFewTiles = 8;
    const bool wastes_much = ceil_div(rows, kRows) % kMaxCluster != 0 && rows < kFewTiles * kRows;
    MatmulConfig best;
    int64_t least = 0;
    for (const int tile_columns : columns) {
      for (const int cluster : {kMaxCluster, 1}) {
        if (cluster > 1 && wastes_much) continue;
        const TileScheduler scheduler(product, config(tile_columns, cluster),
                                      raster(tokens_are_rows));
        const int64_t waves = ceil_div(scheduler.tiles(), scheduler.persistent_clusters(target));
        const int64_t cost = waves * (max_of(tile_columns, kFewestColumns) + fixed_columns);
        if (least != 0 && cost >= least) continue;
        least = cost;
        best = config(tile_columns, cluster);
      }
    }
    return best;
  }
};

}  // namespace tightbit::cuda::prefill
