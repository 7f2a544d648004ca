#include "cuda/hopper/decode_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace tightbit::cuda::decode {
namespace {

constexpr int kGroupChannels = 64;
constexpr int kMaxGroups = 4;
constexpr int kStageAlignment = 1024;
/// A warpgroup holds on to one stage until it has started on its next.
constexpr int kMinStagesPerTurn = 2;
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
  const int64_t fitting = budget / neighbours / stage_bytes(config, source, product) / turns;
  const int64_t useful = ceil_div(ceil_div(product.k, kDepthBlock), config.splits * turns);
  config.stages = turns * static_cast<int>(clamped<int64_t>(min_of(fitting, useful),
                                                            kMinStagesPerTurn, kMaxStages / turns));
  return config;
}

/// Calls `body` with each configuration worth a thought. Only the tuner thinks about `crowded`
/// ones, which have more than two warpgroups and yet share their channels.
template <class Body>
void for_each_config(Source source, const Matmul& product, const Target& target, bool crowded,
                     const Body& body) {
  const int tokens = token_tile(source, product);
  const int64_t depth = ceil_div(product.k, kDepthBlock);
  for (int channels = kGroupChannels; channels <= max_channels(source, product, tokens);
       channels *= 2) {
    const int fewest = channels / kGroupChannels;
    for (int groups = fewest; groups <= (crowded ? max_groups(source, tokens) : max_of(fewest, 2));
         groups += fewest) {
      for (const int splits : kSplits) {
        const MatmulConfig shape{
            .tokens = tokens, .channels = channels, .splits = splits, .groups = groups};
        const int parts = splits * turns_of(shape);
        if (parts > 1 && (parts > depth || thread_blocks(product, shape) > 2 * target.processors))
          break;
        for (const int budget : {kHalfOfSharedMemory, kAllOfSharedMemory}) {
          const MatmulConfig config = with_stages(shape, source, product, target, budget);
          if (config.stages * stage_bytes(config, source, product) <= kAllOfSharedMemory)
            body(config);
        }
      }
    }
  }
}

/// The warps for which a multiprocessor has registers. Each quarter of it has its own.
int resident_warps(Source source, int tokens) {
  constexpr int kRegistersPerLane = 512;
  return 4 * (kRegistersPerLane / registers(source, tokens));
}

/// A guess at the time, in microseconds. Its constants are fitted to an H100, on eight shapes and
/// up to 128 tokens, where its choice is within 3% of the best on average.
float predict(const MatmulConfig& config, Source source, const Matmul& product,
              const Target& target) {
  constexpr float kBytesPerMicrosecond = 3e6F;
  constexpr float kFeedPerByte = 1.2e-5F;
  constexpr float kTensorPerToken = 0.0081F;
  constexpr float kLatencyPerSlice = 0.1F;
  constexpr float kPerSplit = 0.15F;
  constexpr float kLargeCluster = 0.68F;
  constexpr float kPerSum = 0.13F / 1024;
  constexpr float kShortRing = 0.27F;
  constexpr float kNoRoomForSuccessor = 0.28F;
  /// Decoding barely outruns the memory, so it never makes up for a start with an empty ring.
  constexpr float kColdStart = 0.12F;
  // Clusters of more than two cannot use every multiprocessor.
  const int usable =
      config.splits <= 2 ? target.processors : max_of(target.processors * 17 / 20, 1);
  const auto neighbours = static_cast<float>(ceil_div(thread_blocks(product, config), usable));
  const auto turns = static_cast<float>(turns_of(config));
  const auto depth = static_cast<float>(ceil_div(ceil_div(product.k, kDepthBlock), config.splits));
  const auto stage = static_cast<float>(stage_bytes(config, source, product));

  const float memory = static_cast<float>(product.n) * static_cast<float>(product.k) *
                       weight_stage_bytes(source, product.w, kGroupChannels, kDepthBlock) /
                       (kGroupChannels * kDepthBlock) / kBytesPerMicrosecond;
  const float math =
      depth * (neighbours * config.channels / kGroupChannels * config.tokens * kTensorPerToken +
               activation_bytes(source) * kLatencyPerSlice / turns);
  const float feed = depth * neighbours * stage * kFeedPerByte;
  const float busy = std::sqrt(memory * memory + math * math + feed * feed);

  // How much of a multiprocessor its thread blocks ask for. Beyond all of it, they take turns.
  const float fullness =
      neighbours *
      max_of(config.stages * stage / (2 * kHalfOfSharedMemory + kStageAlignment * 2),
             (4.0F * config.groups + kFetchingWarps) / resident_warps(source, config.tokens));
  constexpr float kSecondWave = 10.0F;
  const bool leaves_no_room = fullness > 0.5F;
  const bool starts_cold = leaves_no_room && activation_bytes(source) == 2 && config.tokens <= 32;
  return busy * (1.0F + kShortRing * turns / config.stages +
                 (fullness > 1.0F ? kSecondWave : 0.0F) + (starts_cold ? kColdStart : 0.0F)) +
         kPerSplit * config.splits + (config.splits > 2 ? kLargeCluster : 0.0F) +
         kPerSum * neighbours * turns * config.tokens * config.channels +
         (leaves_no_room ? kNoRoomForSuccessor : 0.0F);
}

}  // namespace

int stage_bytes(const MatmulConfig& config, Source source, const Matmul& product) {
  return round_up(config.tokens * kDepthBlock * activation_bytes(source) +
                      weight_stage_bytes(source, product.w, config.channels, kDepthBlock),
                  kStageAlignment);
}

int turns_of(const MatmulConfig& config) {
  return config.groups * kGroupChannels / config.channels;
}

int64_t thread_blocks(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(product.m, config.tokens) * ceil_div(product.n, config.channels) * config.splits;
}

MatmulConfig choose(Source source, const Matmul& product, const Target& target) {
  MatmulConfig best;
  float least = std::numeric_limits<float>::infinity();
  for_each_config(source, product, target, /*crowded=*/false, [&](const MatmulConfig& config) {
    const float time = predict(config, source, product, target);
    if (time >= least) return;
    least = time;
    best = config;
  });
  return best;
}

std::vector<MatmulConfig> candidates(Source source, const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs;
  for_each_config(source, product, target, /*crowded=*/true, [&](const MatmulConfig& config) {
    if (std::ranges::find(configs, config) == configs.end()) configs.push_back(config);
  });
  return configs;
}

}  // namespace tightbit::cuda::decode
