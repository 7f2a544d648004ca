#include "cuda/matmul/sm90/decode/config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace tightbit::cuda::decode {
namespace {

constexpr int kWarpgroupChannels = 64;
constexpr int kMaxWarpgroups = 4;
constexpr int kWarpgroupThreads = 128;
constexpr std::array kSplitK{1, 2, 3, 4, 6, kMaxCluster};

/// What the pipelines on one SM may take if the next kernel's are to fit too, and if not.
constexpr int kHalfOfSharedMemory = 104 * 1024;
constexpr int kAllOfSharedMemory = 204 * 1024;

int token_tile(Scheme scheme, const Matmul& product) {
  // Decoded bytes leave no registers for a second set of that many accumulators.
  const bool is_crowded = scheme == Scheme::w8a16 && scales_accumulators(product);
  int tokens = 8;
  while (tokens < product.m && tokens < (is_crowded ? kMaxTokens / 2 : kMaxTokens)) tokens *= 2;
  return tokens;
}

int max_channels(Scheme scheme, const Matmul& product, int tokens) {
  return min_of(scales_accumulators(product) ? kMaxScaledChannels : kMaxChannels,
                max_warpgroups(scheme, tokens) * kWarpgroupChannels);
}

/// As many stages as let an SM's share of the CTAs fit in `budget` bytes. Each
/// stage always falls to the same warpgroups.
MatmulConfig with_stages(MatmulConfig config, Scheme scheme, const Matmul& product,
                         const Target& target, int budget) {
  const int k_slices = k_slices_of(config);
  const int64_t neighbours = ceil_div(TileScheduler(product, config).ctas(), target.processors);
  const int64_t fitting = budget / neighbours / stage_bytes(config, scheme, product) / k_slices;
  const int64_t useful = ceil_div(ceil_div(product.k, kTileK), config.split_k * k_slices);
  config.stages =
      k_slices * static_cast<int>(clamped<int64_t>(min_of(fitting, useful), kMinStagesPerSlice,
                                                   kMaxStages / k_slices));
  return config;
}

/// Calls `body` with each configuration worth a thought. Only the tuner thinks about `crowded`
/// ones, which have more than two warpgroups and yet share their channels.
template <class Body>
void for_each_config_of(int tokens, Scheme scheme, const Matmul& product, const Target& target,
                        bool crowded, const Body& body) {
  const int64_t k_tiles = ceil_div(product.k, kTileK);
  for (int channels = kWarpgroupChannels; channels <= max_channels(scheme, product, tokens);
       channels *= 2) {
    const int fewest = channels / kWarpgroupChannels;
    for (int warpgroups = fewest;
         warpgroups <= (crowded ? max_warpgroups(scheme, tokens) : max_of(fewest, 2));
         warpgroups += fewest) {
      for (const int split_k : kSplitK) {
        const MatmulConfig shape{
            .tokens = tokens, .channels = channels, .split_k = split_k, .warpgroups = warpgroups};
        const int parts = split_k * k_slices_of(shape);
        if (parts > 1 &&
            (parts > k_tiles || TileScheduler(product, shape).ctas() > 2 * target.processors))
          break;
        for (const int budget : {kHalfOfSharedMemory, kAllOfSharedMemory}) {
          const MatmulConfig config = with_stages(shape, scheme, product, target, budget);
          if (config.stages * stage_bytes(config, scheme, product) <= kAllOfSharedMemory)
            body(config);
        }
      }
    }
  }
}

/// The largest tiles of tokens may be too few to fill the GPU, so half their size is tried too.
template <class Body>
void for_each_config(Scheme scheme, const Matmul& product, const Target& target, bool crowded,
                     const Body& body) {
  const int tokens = token_tile(scheme, product);
  for_each_config_of(tokens, scheme, product, target, crowded, body);
  if (tokens == kMaxTokens) for_each_config_of(tokens / 2, scheme, product, target, crowded, body);
}

/// The warps for which an SM has registers. Each quarter of it has its own.
int resident_warps(Scheme scheme, int tokens) {
  constexpr int kRegistersPerLane = 512;
  return 4 * (kRegistersPerLane / registers(scheme, tokens, /*fuses_quant=*/false));
}

/// The most K tiles that fall to one CTA.
int64_t k_tiles_per_cta(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(ceil_div(product.k, kTileK), config.split_k);
}

/// The CTAs on the busiest SM. Clusters of more than two cannot use them all.
int64_t neighbours_of(int64_t blocks, int cluster, const Target& target) {
  return ceil_div(blocks,
                  cluster <= 2 ? target.processors : max_of(target.processors * 17 / 20, 1));
}

/// Whether the product has a pending quantization of a kind that the kernel knows.
bool can_quantize(const Matmul& product) {
  const Operand& x = product.x;
  const ScaleTable& scale = x.block_scale.present() ? x.block_scale : x.row_scale;
  const bool is_by_token = scale.block_rows == 1 || product.m == 1;
  const bool has_plain_blocks =
      x.block_scale.present()
          ? product.quantization.is_dynamic && is_by_token && scale.block_columns == kTileK
          : is_by_token || scale.block_rows == ScaleTable::kUndivided;
  return product.quantization.is_pending && has_plain_blocks && product.m <= kMaxQuantizedTokens &&
         product.k % kPieceBytes == 0 && product.quantization.dtype != DType::float32 &&
         !product.has_zero_points();
}

int token_bits(const Matmul& product) {
  return std::bit_width(static_cast<unsigned>(product.m - 1));
}

int chunk_tiles_of(const Matmul& product, const MatmulConfig& config) {
  return config.warpgroups * kWarpgroupThreads / kSharers >> token_bits(product);
}

int64_t chunks_of(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(k_tiles_per_cta(product, config), chunk_tiles_of(product, config));
}

/// Every cluster reads all of x to find its scales, so the fewer clusters the better. They grow
/// while each of their tiles has a chunk to search, and no SM gets more CTAs for it.
int cluster_tiles_of(const Matmul& product, const MatmulConfig& config, const Target& target) {
  const int64_t blocks = TileScheduler(product, config).ctas();
  const auto serves = [&](int cluster_tiles) {
    const int cluster = cluster_tiles * config.split_k;
    return cluster <= kMaxCluster && blocks % cluster == 0 &&
           cluster_tiles < chunks_of(product, config) &&
           neighbours_of(blocks, cluster, target) == neighbours_of(blocks, config.split_k, target);
  };
  int cluster_tiles = 1;
  while (serves(2 * cluster_tiles)) cluster_tiles *= 2;
  return cluster_tiles;
}

/// A guess at the time, in microseconds. Its constants are fitted to an H100, on seven shapes and
/// up to 256 tokens, where its choice is within 4% of the best on average.
float predict(const MatmulConfig& config, Scheme scheme, const Matmul& product,
              const Target& target, int cluster) {
  constexpr float kBytesPerMicrosecond = 3e6F;
  constexpr float kFeedPerByte = 1.3e-5F;
  /// By the bytes of an activation.
  constexpr std::array kTensorPerToken{0.0F, 0.0037F, 0.027F};
  constexpr float kLatencyPerKTile = 0.18F;
  constexpr float kPerSplit = 0.14F;
  constexpr float kLargeCluster = 0.68F;
  constexpr float kPerAccumulator = 2e-4F;
  constexpr float kPerSharedAccumulator = 1.3e-4F;
  constexpr float kShortPipeline = 0.3F;
  constexpr float kPerGroupOfChannels = 0.01F;
  constexpr float kNoRoomForDependent = 0.18F;
  /// Decoding barely outruns the memory, so it never makes up for a start with an empty pipeline.
  constexpr float kColdStart = 0.083F;
  const int64_t blocks = TileScheduler(product, config).ctas();
  const auto neighbours = static_cast<float>(neighbours_of(blocks, cluster, target));
  const auto k_slices = static_cast<float>(k_slices_of(config));
  const auto k_tiles = static_cast<float>(k_tiles_per_cta(product, config));
  const auto stage = static_cast<float>(stage_bytes(config, scheme, product));

  const float memory = static_cast<float>(product.n) * static_cast<float>(product.k) *
                       weight_stage_bytes(scheme, product.w, kWarpgroupChannels, kTileK) /
                       (kWarpgroupChannels * kTileK) / kBytesPerMicrosecond;
  const float math = k_tiles * (neighbours * config.channels / kWarpgroupChannels * config.tokens *
                                    kTensorPerToken[activation_bytes(scheme)] +
                                (scheme == Scheme::w8a8 ? 1 : 2) * kLatencyPerKTile / k_slices);
  const float feed = k_tiles * neighbours * stage * kFeedPerByte;
  const float busy = std::sqrt(memory * memory + math * math + feed * feed);

  // How much of an SM its CTAs ask for. Beyond all of it, there is a second wave.
  const float fullness =
      neighbours *
      max_of(config.stages * stage / (2 * kHalfOfSharedMemory + kTileAlignment * 2),
             (4.0F * config.warpgroups + kProducerWarps) / resident_warps(scheme, config.tokens));
  constexpr float kSecondWave = 10.0F;
  const bool leaves_no_room = fullness > 0.5F && 2 * blocks > target.processors;
  const bool starts_cold = leaves_no_room && activation_bytes(scheme) == 2 && config.tokens <= 32;
  const float pipeline_share = k_slices / config.stages;
  const float slowdown = kShortPipeline * pipeline_share * pipeline_share +
                         kPerGroupOfChannels * config.channels / kWarpgroupChannels +
                         (fullness > 1.0F ? kSecondWave : 0.0F) + (starts_cold ? kColdStart : 0.0F);
  const float per_accumulator =
      kPerAccumulator * k_slices + (config.split_k > 1 ? kPerSharedAccumulator : 0.0F);
  return busy * (1.0F + slowdown) + kPerSplit * config.split_k +
         (cluster > 2 ? kLargeCluster : 0.0F) +
         per_accumulator * neighbours * config.tokens * config.channels +
         (leaves_no_room ? kNoRoomForDependent : 0.0F);
}

/// The same for a kernel that quantizes x for an 8-bit weight. This only ranks: on 23 shapes its
/// choice is within 4% of the best on average.
float predict_fused(const MatmulConfig& config, const Matmul& product, const Target& target) {
  constexpr float kPerChunk = 2.0F;
  /// Four warpgroups have long chunks, but leave no registers for the next kernel.
  constexpr float kFourWarpgroups = 20.0F;
  /// Where a few SMs encode for two CTAs, the others wait for them.
  constexpr float kLopsided = 1.3F;
  const int cluster = config.split_k * quantizer_layout(product, config, target).cluster_tiles;
  const int64_t extra = TileScheduler(product, config).ctas() - target.processors;
  const bool is_lopsided = cluster <= 2 && extra > 0 && 3 * extra <= target.processors;
  return predict(config, Scheme::w8a8, product, target, cluster) *
             (is_lopsided ? kLopsided : 1.0F) +
         kPerChunk * static_cast<float>(chunks_of(product, config)) +
         (config.warpgroups == kMaxWarpgroups ? kFourWarpgroups : 0.0F);
}

}  // namespace

int stage_bytes(const MatmulConfig& config, Scheme scheme, const Matmul& product) {
  return round_up(config.tokens * kTileK * activation_bytes(scheme) +
                      weight_stage_bytes(scheme, product.w, config.channels, kTileK),
                  kTileAlignment);
}

QuantizerLayout quantizer_layout(const Matmul& product, const MatmulConfig& config,
                                 const Target& target) {
  QuantizerLayout layout{.token_bits = token_bits(product),
                         .chunk_tiles = chunk_tiles_of(product, config),
                         .piece_bytes = static_cast<int>(product.m | 1) * kPieceBytes};
  // INT8 has no code for NaN, so under a static scale its rows are searched for one.
  if ((product.quantization.is_dynamic || product.x.is<Int8>()) &&
      !product.x.block_scale.present()) {
    layout.cluster_tiles = cluster_tiles_of(product, config, target);
    layout.holds_row = product.k <= int64_t{layout.chunk_tiles} * kTileK;
    layout.amax_ctas = layout.holds_row ? 1 : config.split_k * layout.cluster_tiles;
  }
  const auto blocks =
      static_cast<int>(min_of<int64_t>(k_tiles_per_cta(product, config), layout.chunk_tiles));
  const int per_token = config.tokens * static_cast<int>(sizeof(float));
  layout.scales =
      blocks * (kTileK / kPieceBytes) * layout.piece_bytes + config.tokens * kPieceBytes;
  layout.largest = layout.scales + (product.x.block_scale.present() ? blocks * per_token : 0);
  layout.bytes = layout.largest + per_token;
  return layout;
}

bool quantizes_activations(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                           const Target& target) {
  if (scheme == Scheme::w8a8) return can_quantize(product);
  // Decoding a weight leaves no time to spare. Beyond this many values on an SM,
  // encoding them takes longer than the launch that it saves.
  constexpr int64_t kMostValues = 32'768;
  const int64_t neighbours = ceil_div(TileScheduler(product, config).ctas(), target.processors);
  return can_quantize(product) && (neighbours * k_tiles_per_cta(product, config) * kTileK
                                   << token_bits(product)) <= kMostValues;
}

int k_slices_of(const MatmulConfig& config) {
  return config.warpgroups * kWarpgroupChannels / config.channels;
}

MatmulConfig choose(Scheme scheme, const Matmul& product, const Target& target) {
  MatmulConfig best;
  float least = std::numeric_limits<float>::infinity();
  const bool fuses_quant = scheme == Scheme::w8a8 && can_quantize(product);
  for_each_config(scheme, product, target, /*crowded=*/false, [&](const MatmulConfig& config) {
    const float time = fuses_quant ? predict_fused(config, product, target)
                                   : predict(config, scheme, product, target, config.split_k);
    if (time >= least) return;
    least = time;
    best = config;
  });
  // Where the share of K is short, a longer pipeline of a decoded weight is up to 8% slower on an
  // H100.
  constexpr int kShortShare = 32;
  constexpr int kShortShareStages = 10;
  if (scheme != Scheme::w8a8 && best.tokens <= 16 &&
      product.k <= int64_t{kShortShare} * kTileK * best.split_k) {
    best.stages = min_of(best.stages, round_up(kShortShareStages, k_slices_of(best)));
  }
  return best;
}

std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs{choose(scheme, product, target)};
  for_each_config(scheme, product, target, /*crowded=*/true, [&](const MatmulConfig& config) {
    if (std::ranges::find(configs, config) == configs.end()) configs.push_back(config);
  });
  return configs;
}

}  // namespace tightbit::cuda::decode
