#include "cuda/hopper/decode_config.h"

#include <algorithm>
#include <array>

namespace tightbit::cuda::decode {
namespace {

constexpr int kGroupChannels = 64;
constexpr int kMaxGroups = 4;
constexpr int kStageAlignment = 1024;
constexpr std::array kSplits{1, 2, 3, 4, 6, 8};

/// What the rings on one multiprocessor may take if the next kernel's are to fit too, and if not.
constexpr int kHalfOfSharedMemory = 104 * 1024;
constexpr int kAllOfSharedMemory = 204 * 1024;

int token_tile(Source source, const Matmul& product) {
  int tokens = 8;
  while (tokens < product.m && tokens < max_tokens(source)) tokens *= 2;
  return tokens;
}

int max_channels(Source source, const Matmul& product, int tokens) {
  return min_of(scales_partial_sums(product) ? kMaxScaledChannels : kMaxChannels,
                max_groups(source, tokens) * kGroupChannels);
}

/// As many stages as let a multiprocessor's share of the thread blocks fit in `budget` bytes. Each
/// stage always falls to the same warpgroups.
MatmulConfig with_stages(MatmulConfig config, Source source, const Matmul& product,
                         const Target& target, int budget) {
  const int turns = turns_of(config);
  const int64_t neighbours = ceil_div(thread_blocks(product, config), target.processors);
  const int64_t fitting = budget / neighbours / stage_bytes(config, source) / turns;
  const int64_t useful = ceil_div(ceil_div(product.k, kDepthBlock), config.splits * turns);
  config.stages = turns * static_cast<int>(clamped<int64_t>(
                              min_of(fitting, useful), turns == 1 ? 2 : 1, kMaxStages / turns));
  return config;
}

}  // namespace

int stage_bytes(const MatmulConfig& config, Source source) {
  return round_up(config.tokens * kDepthBlock * activation_bytes(source) +
                      weight_stage_bytes(source, config.channels, kDepthBlock),
                  kStageAlignment);
}

int turns_of(const MatmulConfig& config) {
  return config.groups * kGroupChannels / config.channels;
}

int64_t thread_blocks(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(product.m, config.tokens) * ceil_div(product.n, config.channels) * config.splits;
}

MatmulConfig choose(Source source, const Matmul& product, const Target& target) {
  const int tokens = token_tile(source, product);
  MatmulConfig config{.tokens = tokens, .channels = 128, .splits = 1, .groups = 2};
  for (const int splits : kSplits) {
    MatmulConfig wider = config;
    wider.splits = splits;
    if (thread_blocks(product, wider) <= target.processors && splits * 4 * kDepthBlock <= product.k)
      config = wider;
  }
  return with_stages(config, source, product, target, kAllOfSharedMemory);
}

std::vector<MatmulConfig> candidates(Source source, const Matmul& product, const Target& target) {
  const int tokens = token_tile(source, product);
  std::vector<MatmulConfig> configs;
  for (int channels = kGroupChannels; channels <= max_channels(source, product, tokens);
       channels *= 2) {
    for (int groups = channels / kGroupChannels; groups <= max_groups(source, tokens);
         groups *= 2) {
      for (const int splits : kSplits) {
        const MatmulConfig shape{
            .tokens = tokens, .channels = channels, .splits = splits, .groups = groups};
        const bool too_fine =
            splits * turns_of(shape) > ceil_div(product.k, kDepthBlock) ||
            thread_blocks(product, shape) * groups > 2 * kMaxGroups * target.processors ||
            thread_blocks(product, shape) > 2 * target.processors;
        if (splits * turns_of(shape) > 1 && too_fine) continue;
        for (const int budget : {kHalfOfSharedMemory, kAllOfSharedMemory}) {
          const MatmulConfig config = with_stages(shape, source, product, target, budget);
          if (std::ranges::find(configs, config) == configs.end()) configs.push_back(config);
        }
      }
    }
  }
  return configs;
}

}  // namespace tightbit::cuda::decode
