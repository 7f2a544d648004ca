// The `mma.sync` kernel's tile sizes and split-K.
#pragma once

#include <array>
#include <vector>

#include "cuda/matmul/common/groups.h"
#include "cuda/matmul/common/scheme.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::mma {

inline constexpr std::array kTokenTiles{16, 64, 128};
inline constexpr int kMaxSplitK = 8;

TB_HD constexpr int channels_for(int tokens) { return tokens <= 16 ? 64 : 128; }

/// Splits K while the CTAs still fit on the GPU at once, and each keeps a pipeline's worth. Under
/// batch invariance, it counts those of one tile of tokens.
inline MatmulConfig with_split_k(int tokens, const Matmul& product, const Target& target) {
  constexpr int kMinKTilesPerSplit = 4;
  MatmulConfig config{.tokens = tokens, .channels = channels_for(tokens)};
  const int resident = target.processors * (tokens <= 16 ? 4 : 2);
  const int64_t fitting =
      target.batch_invariant
          ? target.processors / ceil_div(product.n, channels_for(kTokenTiles.back()))
          : resident / TileScheduler(product, config).tiles();
  const int64_t split_k = min_of(fitting, product.k / (kMinKTilesPerSplit * kTileK));
  config.split_k = static_cast<int>(clamped<int64_t>(split_k, 1, kMaxSplitK));
  return config;
}

inline MatmulConfig choose(const Matmul& product, const Target& target) {
  for (const int tokens : kTokenTiles) {
    if (product.m <= tokens) return with_split_k(tokens, product, target);
  }
  return with_split_k(kTokenTiles.back(), product, target);
}

/// A tile costs the same however few of its tokens exist, so two small ones beat one large.
inline MatmulConfig choose_grouped(const Matmul& product, const Target& /*target*/) {
  const int64_t rows = LikelyGroups(product.groups).large_group();
  const int tokens = kTokenTiles[rows <= 2 * kTokenTiles[0]   ? 0
                                 : rows <= 2 * kTokenTiles[1] ? 1
                                                              : 2];
  return {.tokens = tokens, .channels = channels_for(tokens), .split_k = 1};
}

inline std::vector<MatmulConfig> candidates(const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs;
  for (const int tokens : kTokenTiles) {
    for (MatmulConfig config = with_split_k(tokens, product, target); config.split_k > 0;
         config.split_k /= 2) {
      configs.push_back(config);
    }
  }
  return configs;
}

/// A split that ignores M would have no bound on its workspace.
inline int64_t pass_tokens(const Matmul& /*product*/, const MatmulConfig& config,
                           const Target& target) {
  return target.batch_invariant && config.split_k > 1 ? 1024 : int64_t{1} << 30;
}

inline int64_t scratch_bytes(const Matmul& product, const MatmulConfig& config,
                             const Target& /*target*/) {
  if (config.split_k == 1) return 0;
  return TileScheduler(product, config).ctas() * config.tokens * config.channels *
         int64_t{sizeof(float)};
}

}  // namespace tightbit::cuda::mma
