// How the `mma.sync` kernel divides a product.
#pragma once

#include <array>
#include <vector>

#include "cuda/matmul/pairings.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::mma {

inline constexpr std::array kTokenTiles{16, 64, 128};
inline constexpr int kMaxSplits = 8;

TB_HD constexpr int channels_for(int tokens) { return tokens <= 16 ? 64 : 128; }

inline int64_t tile_count(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(product.m, config.tokens) * ceil_div(product.n, config.channels);
}

/// Splits K while the thread blocks still fit on the GPU at once, and each keeps a ring's worth.
inline MatmulConfig with_splits(int tokens, const Matmul& product, const Target& target) {
  constexpr int kMinBlocksPerSplit = 4;
  MatmulConfig config{.tokens = tokens, .channels = channels_for(tokens)};
  const int resident = target.processors * (tokens <= 16 ? 4 : 2);
  const int64_t splits = min_of(resident / tile_count(product, config),
                                product.k / (kMinBlocksPerSplit * kDepthBlock));
  config.splits = static_cast<int>(clamped<int64_t>(splits, 1, kMaxSplits));
  return config;
}

inline MatmulConfig choose(const Matmul& product, const Target& target) {
  for (const int tokens : kTokenTiles) {
    if (product.m <= tokens) return with_splits(tokens, product, target);
  }
  return with_splits(kTokenTiles.back(), product, target);
}

inline std::vector<MatmulConfig> candidates(const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs;
  for (const int tokens : kTokenTiles) {
    for (MatmulConfig config = with_splits(tokens, product, target); config.splits > 0;
         config.splits /= 2) {
      configs.push_back(config);
    }
  }
  return configs;
}

inline int64_t scratch_bytes(const Matmul& product, const MatmulConfig& config,
                             const Target& /*target*/) {
  if (config.splits == 1) return 0;
  return tile_count(product, config) * config.splits * config.tokens * config.channels *
         int64_t{sizeof(float)};
}

}  // namespace tightbit::cuda::mma
