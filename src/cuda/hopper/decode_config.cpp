#include "cuda/hopper/decode_config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace tightbit::cuda::decode {
namespace {

constexpr int kGroupChannels = 64;
constexpr int kMaxGroups = 4;
constexpr int kGroupThreads = 128;
constexpr std::array kSplits{1, 2, 3, 4, 6, kMaxCluster};

/// What the rings on one multiprocessor may take if the next kernel's are to fit too, and if not.
constexpr int kHalfOfSharedMemory = 104 * 1024;
constexpr int kAllOfSharedMemory = 204 * 1024;

int token_tile(Source source, const Matmul& product) {
  // Decoded bytes leave no registers for a second set of that many sums.
  const bool is_crowded = source == Source::bytes && scales_partial_sums(product);
  int tokens = 8;
  while (tokens < product.m && tokens < (is_crowded ? kMaxTokens / 2 : kMaxTokens)) tokens *= 2;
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
void for_each_config_of(int tokens, Source source, const Matmul& product, const Target& target,
                        bool crowded, const Body& body) {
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

/// The largest tiles of tokens may be too few to fill the GPU, so half their size has a turn too.
template <class Body>
void for_each_config(Source source, const Matmul& product, const Target& target, bool crowded,
                     const Body& body) {
  const int tokens = token_tile(source, product);
  for_each_config_of(tokens, source, product, target, crowded, body);
  if (tokens == kMaxTokens) for_each_config_of(tokens / 2, source, product, target, crowded, body);
}

/// The warps for which a multiprocessor has registers. Each quarter of it has its own.
int resident_warps(Source source, int tokens) {
  constexpr int kRegistersPerLane = 512;
  return 4 * (kRegistersPerLane / registers(source, tokens, /*rounds=*/false));
}

/// The most depth blocks that fall to one thread block.
int64_t share_of(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(ceil_div(product.k, kDepthBlock), config.splits);
}

/// The thread blocks on the busiest multiprocessor. Clusters of more than two cannot use them all.
int64_t neighbours_of(int64_t blocks, int cluster, const Target& target) {
  return ceil_div(blocks,
                  cluster <= 2 ? target.processors : max_of(target.processors * 17 / 20, 1));
}

/// Whether the product has a pending rounding of a kind that the kernel knows.
bool can_round(const Matmul& product) {
  const Operand& x = product.x;
  const ScaleTable& scale = x.block_scale.present() ? x.block_scale : x.row_scale;
  const bool is_by_token = scale.block_rows == 1 || product.m == 1;
  const bool has_plain_blocks =
      x.block_scale.present()
          ? product.rounding.is_dynamic && is_by_token && scale.block_columns == kDepthBlock
          : is_by_token || scale.block_rows == ScaleTable::kUndivided;
  return product.rounding.is_pending && has_plain_blocks && product.m <= kMaxRoundedTokens &&
         product.k % kPieceBytes == 0 && product.rounding.dtype != DType::float32 &&
         !product.has_zero_points();
}

int token_bits(const Matmul& product) {
  return std::bit_width(static_cast<unsigned>(product.m - 1));
}

int stretch_of(const Matmul& product, const MatmulConfig& config) {
  return config.groups * kGroupThreads / kSharers >> token_bits(product);
}

int64_t stretches_of(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(share_of(product, config), stretch_of(product, config));
}

/// Every cluster reads all of x to find its scales, so the fewer clusters the better. They grow
/// while each peer has a stretch to search, and no multiprocessor gets more thread blocks for it.
int peers_of(const Matmul& product, const MatmulConfig& config, const Target& target) {
  const int64_t blocks = thread_blocks(product, config);
  const auto serves = [&](int peers) {
    const int cluster = peers * config.splits;
    return cluster <= kMaxCluster && blocks % cluster == 0 &&
           peers < stretches_of(product, config) &&
           neighbours_of(blocks, cluster, target) == neighbours_of(blocks, config.splits, target);
  };
  int peers = 1;
  while (serves(2 * peers)) peers *= 2;
  return peers;
}

/// A guess at the time, in microseconds. Its constants are fitted to an H100, on seven shapes and
/// up to 256 tokens, where its choice is within 4% of the best on average.
float predict(const MatmulConfig& config, Source source, const Matmul& product,
              const Target& target, int cluster) {
  constexpr float kBytesPerMicrosecond = 3e6F;
  constexpr float kFeedPerByte = 1.3e-5F;
  /// By the bytes of an activation.
  constexpr std::array kTensorPerToken{0.0F, 0.0037F, 0.027F};
  constexpr float kLatencyPerBlock = 0.18F;
  constexpr float kPerSplit = 0.14F;
  constexpr float kLargeCluster = 0.68F;
  constexpr float kPerSum = 2e-4F;
  constexpr float kPerSharedSum = 1.3e-4F;
  constexpr float kShortRing = 0.3F;
  constexpr float kPerGroupOfChannels = 0.01F;
  constexpr float kNoRoomForSuccessor = 0.18F;
  /// Decoding barely outruns the memory, so it never makes up for a start with an empty ring.
  constexpr float kColdStart = 0.083F;
  const int64_t blocks = thread_blocks(product, config);
  const auto neighbours = static_cast<float>(neighbours_of(blocks, cluster, target));
  const auto turns = static_cast<float>(turns_of(config));
  const auto depth = static_cast<float>(share_of(product, config));
  const auto stage = static_cast<float>(stage_bytes(config, source, product));

  const float memory = static_cast<float>(product.n) * static_cast<float>(product.k) *
                       weight_stage_bytes(source, product.w, kGroupChannels, kDepthBlock) /
                       (kGroupChannels * kDepthBlock) / kBytesPerMicrosecond;
  const float math = depth * (neighbours * config.channels / kGroupChannels * config.tokens *
                                  kTensorPerToken[activation_bytes(source)] +
                              (source == Source::direct ? 1 : 2) * kLatencyPerBlock / turns);
  const float feed = depth * neighbours * stage * kFeedPerByte;
  const float busy = std::sqrt(memory * memory + math * math + feed * feed);

  // How much of a multiprocessor its thread blocks ask for. Beyond all of it, they take turns.
  const float fullness =
      neighbours *
      max_of(config.stages * stage / (2 * kHalfOfSharedMemory + kTileAlignment * 2),
             (4.0F * config.groups + kFetchingWarps) / resident_warps(source, config.tokens));
  constexpr float kSecondWave = 10.0F;
  const bool leaves_no_room = fullness > 0.5F && 2 * blocks > target.processors;
  const bool starts_cold = leaves_no_room && activation_bytes(source) == 2 && config.tokens <= 32;
  const float ring_share = turns / config.stages;
  const float slowdown = kShortRing * ring_share * ring_share +
                         kPerGroupOfChannels * config.channels / kGroupChannels +
                         (fullness > 1.0F ? kSecondWave : 0.0F) + (starts_cold ? kColdStart : 0.0F);
  const float per_sum = kPerSum * turns + (config.splits > 1 ? kPerSharedSum : 0.0F);
  return busy * (1.0F + slowdown) + kPerSplit * config.splits +
         (cluster > 2 ? kLargeCluster : 0.0F) +
         per_sum * neighbours * config.tokens * config.channels +
         (leaves_no_room ? kNoRoomForSuccessor : 0.0F);
}

/// The same for a kernel that rounds x for an 8-bit weight. This only ranks: on 23 shapes its
/// choice is within 4% of the best on average.
float predict_rounding(const MatmulConfig& config, const Matmul& product, const Target& target) {
  constexpr float kPerStretch = 2.0F;
  /// Four warpgroups have long stretches, but leave no registers for the next kernel.
  constexpr float kFourGroups = 20.0F;
  /// Where a few multiprocessors encode for two thread blocks, the others wait for them.
  constexpr float kLopsided = 1.3F;
  const int cluster = config.splits * rounded_layout(product, config, target).peers;
  const int64_t extra = thread_blocks(product, config) - target.processors;
  const bool is_lopsided = cluster <= 2 && extra > 0 && 3 * extra <= target.processors;
  return predict(config, Source::direct, product, target, cluster) *
             (is_lopsided ? kLopsided : 1.0F) +
         kPerStretch * static_cast<float>(stretches_of(product, config)) +
         (config.groups == kMaxGroups ? kFourGroups : 0.0F);
}

}  // namespace

int stage_bytes(const MatmulConfig& config, Source source, const Matmul& product) {
  return round_up(config.tokens * kDepthBlock * activation_bytes(source) +
                      weight_stage_bytes(source, product.w, config.channels, kDepthBlock),
                  kTileAlignment);
}

RoundedLayout rounded_layout(const Matmul& product, const MatmulConfig& config,
                             const Target& target) {
  RoundedLayout layout{.token_bits = token_bits(product),
                       .stretch = stretch_of(product, config),
                       .piece_bytes = static_cast<int>(product.m | 1) * kPieceBytes};
  // INT8 has no code for NaN, so under a static scale its rows are searched for one.
  if ((product.rounding.is_dynamic || product.x.is<Int8>()) && !product.x.block_scale.present()) {
    layout.peers = peers_of(product, config, target);
    layout.holds_row = product.k <= int64_t{layout.stretch} * kDepthBlock;
    layout.measurers = layout.holds_row ? 1 : config.splits * layout.peers;
  }
  const auto blocks = static_cast<int>(min_of<int64_t>(share_of(product, config), layout.stretch));
  const int per_token = config.tokens * static_cast<int>(sizeof(float));
  layout.scales =
      blocks * (kDepthBlock / kPieceBytes) * layout.piece_bytes + config.tokens * kPieceBytes;
  layout.largest = layout.scales + (product.x.block_scale.present() ? blocks * per_token : 0);
  layout.bytes = layout.largest + per_token;
  return layout;
}

bool rounds_activations(Source source, const Matmul& product, const MatmulConfig& config,
                        const Target& target) {
  if (source == Source::direct) return can_round(product);
  // Decoding a weight leaves no time to spare. Beyond this many values on a multiprocessor,
  // encoding them takes longer than the launch that it saves.
  constexpr int64_t kMostValues = 32'768;
  const int64_t neighbours = ceil_div(thread_blocks(product, config), target.processors);
  return can_round(product) && (neighbours * share_of(product, config) * kDepthBlock
                                << token_bits(product)) <= kMostValues;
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
  const bool rounds = source == Source::direct && can_round(product);
  for_each_config(source, product, target, /*crowded=*/false, [&](const MatmulConfig& config) {
    const float time = rounds ? predict_rounding(config, product, target)
                              : predict(config, source, product, target, config.splits);
    if (time >= least) return;
    least = time;
    best = config;
  });
  // Where the share of K is short, a longer ring of a decoded weight is up to 8% slower on an H100.
  constexpr int kShortShare = 32;
  constexpr int kShortShareStages = 10;
  if (source != Source::direct && best.tokens <= 16 &&
      product.k <= int64_t{kShortShare} * kDepthBlock * best.splits) {
    best.stages = min_of(best.stages, round_up(kShortShareStages, turns_of(best)));
  }
  return best;
}

std::vector<MatmulConfig> candidates(Source source, const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs{choose(source, product, target)};
  for_each_config(source, product, target, /*crowded=*/true, [&](const MatmulConfig& config) {
    if (std::ranges::find(configs, config) == configs.end()) configs.push_back(config);
  });
  return configs;
}

}  // namespace tightbit::cuda::decode
