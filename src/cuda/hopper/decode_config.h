// How the decode kernel divides a product.
#pragma once

#include <array>
#include <vector>

#include "cuda/matmul/operands.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::decode {

inline constexpr int kMaxTokens = 64;
inline constexpr int kMinChannels = 64;
inline constexpr int kMaxChannels = 128;
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 16;
inline constexpr int kMaxSplits = 8;
inline constexpr std::array kSplits{1, 2, 3, 4, 6, kMaxSplits};

/// What the rings on one multiprocessor may take if the next kernel's are to fit too, and if not.
inline constexpr int kHalfOfSharedMemory = 100 * 1024;
inline constexpr int kAllOfSharedMemory = 200 * 1024;

inline int stage_bytes(const MatmulConfig& config, int activation_bytes) {
  return (config.channels + config.tokens * activation_bytes) * kDepthBlock;
}

inline int token_tile(const Matmul& product) {
  int tokens = 8;
  while (tokens < product.m && tokens < kMaxTokens) tokens *= 2;
  return tokens;
}

inline int64_t thread_blocks(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(product.m, config.tokens) * ceil_div(product.n, config.channels) * config.splits;
}

/// As many stages as let a multiprocessor's share of the thread blocks fit in `budget` bytes.
inline MatmulConfig with_stages(MatmulConfig config, const Matmul& product, const Target& target,
                                int activation_bytes, int budget) {
  const int64_t neighbours = ceil_div(thread_blocks(product, config), target.processors);
  const int64_t fitting = budget / neighbours / stage_bytes(config, activation_bytes);
  const int64_t useful = ceil_div(ceil_div(product.k, kDepthBlock), config.splits);
  config.stages =
      static_cast<int>(clamped<int64_t>(min_of(fitting, useful), kMinStages, kMaxStages));
  return config;
}

template <int ActivationBytes>
MatmulConfig choose(const Matmul& product, const Target& target) {
  constexpr int kMinBlocksPerSplit = 4;
  MatmulConfig config{.tokens = token_tile(product), .splits = 1};
  config.channels = config.tokens * ActivationBytes >= 64 ? kMaxChannels : kMinChannels;
  for (const int splits : kSplits) {
    MatmulConfig wider = config;
    wider.splits = splits;
    const int64_t groups = thread_blocks(product, wider) * config.channels / kMinChannels;
    if (groups <= 2 * target.processors && splits * kMinBlocksPerSplit * kDepthBlock <= product.k) {
      config = wider;
    }
  }
  return with_stages(config, product, target, ActivationBytes, kHalfOfSharedMemory);
}

template <int ActivationBytes>
std::vector<MatmulConfig> candidates(const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs;
  for (const int channels : {kMinChannels, kMaxChannels}) {
    for (const int splits : kSplits) {
      const MatmulConfig shape{
          .tokens = token_tile(product), .channels = channels, .splits = splits};
      const bool too_fine = splits > ceil_div(product.k, kDepthBlock) ||
                            thread_blocks(product, shape) > 8 * target.processors;
      if (splits > 1 && too_fine) continue;
      for (const int budget : {kHalfOfSharedMemory, kAllOfSharedMemory}) {
        const MatmulConfig config = with_stages(shape, product, target, ActivationBytes, budget);
        if (configs.empty() || configs.back() != config) configs.push_back(config);
      }
    }
  }
  return configs;
}

}  // namespace tightbit::cuda::decode
