// What the host can know of a grouped product's tiles, whose groups lie on the device.
#pragma once

#include <cmath>

#include "cuda/matmul/common/tile_scheduler.h"

namespace tightbit::cuda {

/// The tiles that hold the gate and the up projection of the same outputs: two, or one for both.
TB_HD int gated_tiles(const Groups& groups) {
  return groups.activates && groups.activation.gate == Activation::Gate::first_half ? 2 : 1;
}

/// The tiles that one cluster of the decode kernel holds: those, or the pairs of one token.
TB_HD int cluster_tiles(const Groups& groups) {
  return groups.weights.apply ? groups.unsorted.slots : gated_tiles(groups);
}

/// Whether Hopper's kernels can apply the activation. Each half of the channels must start a panel.
inline bool can_activate(const Matmul& product) {
  const bool has_halves = product.groups.activation.gate == Activation::Gate::first_half;
  return product.n % (fragments::kTileRows * (has_halves ? 2 : 1)) == 0 &&
         !(product.has_integer_sums() && product.has_zero_points());
}

/// No tile spans two groups. The rows that are in none count as one more.
inline int64_t most_token_tiles(const Matmul& product, int tokens) {
  const Groups& groups = product.groups;
  if (groups.unsorted.pairs > 0) return groups.unsorted.pairs;
  const int64_t rows = groups.rows(product.m);
  const int64_t runs = min_of<int64_t>(groups.count + 1, rows);
  return runs + (rows - runs) / tokens;
}

inline TileScheduler schedule_groups(const Matmul& product, const MatmulConfig& config) {
  const Groups& groups = product.groups;
  const int together = cluster_tiles(groups);
  const int64_t of_tokens =
      most_token_tiles(product, config.tokens) / (groups.weights.apply ? together : 1);
  const int64_t of_channels = together * ceil_div(product.n / gated_tiles(groups), config.channels);
  return TileScheduler::grouped(product, {of_tokens, of_channels}, config.split_k);
}

/// What uniform routing would give.
class LikelyGroups {
 public:
  explicit LikelyGroups(const Groups& groups) : rows_(max_of(groups.likely_rows, 1)) {
    const double mean = rows_ / groups.count;
    const bool is_sorted = groups.unsorted.pairs == 0;
    used_ = is_sorted ? max_of(-groups.count * std::expm1(-mean), 1.0) : rows_;
    large_group_ = is_sorted ? min_of(std::ceil(mean + 2 * std::sqrt(mean)), rows_) : 1;
  }

  /// The rows that few groups exceed.
  [[nodiscard]] int64_t large_group() const { return static_cast<int64_t>(large_group_); }
  [[nodiscard]] int64_t token_tiles(int tokens) const {
    return std::lround(max_of(used_, rows_ / tokens + used_ / 2));
  }

 private:
  double rows_;
  double used_;
  double large_group_;
};

}  // namespace tightbit::cuda
