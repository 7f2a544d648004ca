// How the prefill kernels divide a product, and the order in which they visit its tiles.
//
// A tile has 128 "rows" from one operand and 64 to 256 "columns" from the other. Which of x and the
// weight gives the rows is up to the kernel. A cluster is tiles that share their columns.
#pragma once

#include <span>
#include <vector>

#include "cuda/matmul/pairings.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::prefill {

inline constexpr int kRows = 128;
inline constexpr int kMaxCluster = 2;
/// Products with no more tokens than this are left to the decode kernel.
inline constexpr int kMaxDecodeTokens = 64;

struct TileIndex {
  int row;
  int column;
};

/// Numbers the clusters' tiles so that those in flight together cover a squarish patch, whose
/// operands stay in L2: down a band of rows, then across, and then the next band.
class TileOrder {
 public:
  TileOrder(int64_t rows, int64_t columns, int tile_columns, int cluster)
      : cluster_rows_(static_cast<uint32_t>(ceil_div(rows, kRows * cluster))),
        columns_(static_cast<uint32_t>(ceil_div(columns, tile_columns))),
        band_(kBandRows / (kRows * cluster)),
        cluster_(cluster) {}

  [[nodiscard]] TB_HD uint32_t count() const { return cluster_rows_ * columns_; }

  /// Whether each tile of columns is needed only once, by clusters that run at the same time.
  [[nodiscard]] TB_HD bool has_one_band() const { return cluster_rows_ <= band_; }

  /// The tile of one block of a cluster. The last cluster's may be one too many.
  [[nodiscard]] TB_HD TileIndex at(uint32_t index, int rank) const {
    const uint32_t first_row = index / (band_ * columns_) * band_;
    const uint32_t height = min_of(band_, cluster_rows_ - first_row);
    const uint32_t within = index - first_row * columns_;
    return {static_cast<int>((first_row + within % height) * cluster_ + rank),
            static_cast<int>(within / height)};
  }

 private:
  static constexpr int kBandRows = 2048;

  uint32_t cluster_rows_;
  uint32_t columns_;
  uint32_t band_;
  uint32_t cluster_;
};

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
    const int64_t all_columns = tokens_are_rows ? product.n : product.m;
    // In pairs, an odd number of tiles leaves a thread block with nothing new to do.
    constexpr int kFewTiles = 8;
    const bool wastes_much = ceil_div(rows, kRows) % kMaxCluster != 0 && rows < kFewTiles * kRows;
    MatmulConfig best;
    int64_t least = 0;
    for (const int tile_columns : columns) {
      for (const int cluster : {kMaxCluster, 1}) {
        if (cluster > 1 && wastes_much) continue;
        const int64_t waves = ceil_div(TileOrder(rows, all_columns, tile_columns, cluster).count(),
                                       max_of(target.processors / cluster, 1));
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
