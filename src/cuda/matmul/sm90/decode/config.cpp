#include "cuda/matmul/sm90/decode/config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "cuda/matmul/common/cached.h"
#include "cuda/matmul/common/groups.h"
#include "cuda/matmul/weights/nf4_table.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::decode {
namespace {

constexpr int kWarpgroupChannels = 64;
constexpr int kMaxWarpgroups = 4;
constexpr int kWarpgroupThreads = 128;

/// What the pipelines on one SM may take if the next kernel's are to fit too, and if not.
constexpr int kHalfOfSharedMemory = 104 * 1024;
constexpr int kAllOfSharedMemory = 204 * 1024;

/// The warps for which an SM has registers. Each quarter of it has its own.
int warps_with_registers(Scheme scheme, const Matmul& product, int tokens) {
  constexpr int kRegistersPerLane = 512;
  const bool promotes = scales_accumulators(product)
                            ? !folds_scales(scheme)
                            : activation_bytes(scheme) == 1 && !product.w.is<Int8>();
  const Variant variant{scheme, tokens, promotes,
                        product.quantization.is_pending && tokens <= kMaxQuantizedTokens};
  return 4 *
         (kRegistersPerLane / (product.groups.count > 0 ? kGroupedRegisters : registers(variant)));
}

int max_warpgroups(Scheme scheme, const Matmul& product, int tokens) {
  return min_of((warps_with_registers(scheme, product, tokens) - kProducerWarps) / 4,
                kMaxWarpgroups);
}

int ctas_with_registers(const MatmulConfig& config, Scheme scheme, const Matmul& product) {
  return warps_with_registers(scheme, product, config.tokens) /
         (4 * config.warpgroups + kProducerWarps);
}

/// As many stages as let an SM's share of the CTAs fit in `budget` bytes. Each
/// stage always falls to the same warpgroups.
MatmulConfig with_stages(MatmulConfig config, Scheme scheme, const Matmul& product,
                         const Target& target, int budget) {
  const int k_slices = k_slices_of(config);
  const int64_t neighbours =
      min_of<int64_t>(ceil_div(TileScheduler(product, config).ctas(), target.processors),
                      ctas_with_registers(config, scheme, product));
  const int64_t useful = ceil_div(ceil_div(product.k, kTileK), config.split_k * k_slices);
  config.stages = kMaxStages;
  const auto [w, x, table_bytes] = pipelines_of(config, scheme, product);
  const int64_t room = budget / neighbours - table_bytes;
  const int64_t fitting =
      max_of(room / (w.stage_bytes + x.stage_bytes), (room - x.bytes()) / w.stage_bytes);
  config.stages =
      k_slices * static_cast<int>(clamped<int64_t>(min_of(fitting / k_slices, useful),
                                                   kMinStagesPerSlice, kMaxStages / k_slices));
  return config;
}

/// Calls `body` with each configuration worth a thought.
template <class Body>
void for_each_config_of(int tokens, Scheme scheme, const Matmul& product, const Target& target,
                        FixedSplitK fixed, const Body& body) {
  const int64_t k_tiles = ceil_div(product.k, kTileK);
  const int most_channels = scales_accumulators(product) ? kMaxScaledChannels : kMaxChannels;
  const int most_warpgroups = max_warpgroups(scheme, product, tokens);
  for (int channels = kWarpgroupChannels; channels <= most_channels;
       channels += kWarpgroupChannels) {
    const int fewest = channels / kWarpgroupChannels;
    for (int warpgroups = fewest; warpgroups <= most_warpgroups; warpgroups += fewest) {
      for (const int split_k : kSplitK) {
        const MatmulConfig shape{
            .tokens = tokens, .channels = channels, .split_k = split_k, .warpgroups = warpgroups};
        const int parts = split_k * k_slices_of(shape);
        if (fixed && (split_k != *fixed || parts != *fixed)) continue;
        if (parts > 1 && !fixed &&
            (parts > k_tiles || TileScheduler(product, shape).ctas() > 2 * target.processors))
          break;
        int stages = 0;
        for (const int budget :
             {kHalfOfSharedMemory * 2 / 3, kHalfOfSharedMemory, kAllOfSharedMemory}) {
          const MatmulConfig config = with_stages(shape, scheme, product, target, budget);
          const int bytes =
              max_of(pipelines_of(config, scheme, product).bytes(), inbox_bytes(config, split_k));
          if (config.stages != stages && bytes <= kAllOfSharedMemory) body(config);
          stages = config.stages;
        }
      }
    }
  }
}

/// Narrower tiles than the tokens need may fill the GPU better.
template <class Body>
void for_each_config(Scheme scheme, const Matmul& product, const Target& target, FixedSplitK fixed,
                     const Body& body) {
  constexpr int kMostWaves = 4;
  if (product.m <= 8) return for_each_config_of(8, scheme, product, target, fixed, body);
  int last = 0;
  for_each_token_tile(
      product.m, 16, max_tokens(scheme, scales_accumulators(product)), [&](int tokens) {
        while (!has_width(scheme, tokens)) tokens += 16;
        const int64_t ctas =
            ceil_div(product.m, tokens) * ceil_div(product.n, 2 * kWarpgroupChannels);
        if (tokens == last || (last != 0 && ctas > kMostWaves * target.processors)) return;
        last = tokens;
        for_each_config_of(tokens, scheme, product, target, fixed, body);
      });
}

/// The most K tiles that fall to one CTA.
int64_t k_tiles_per_cta(const Matmul& product, const MatmulConfig& config) {
  return ceil_div(ceil_div(product.k, kTileK), config.split_k);
}

/// The rows of x that a CTA would quantize. Sorted groups may have any number.
int64_t quantized_tokens(const Matmul& product) {
  if (product.groups.count == 0) return product.m;
  return product.groups.unsorted.pairs > 0 ? 1 : Groups::kMaxExtent;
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
  return product.quantization.is_pending && has_plain_blocks &&
         quantized_tokens(product) <= kMaxQuantizedTokens && product.k % kPieceBytes == 0 &&
         product.quantization.dtype != DType::float32 && !product.has_zero_points();
}

int token_bits(const Matmul& product) {
  return std::bit_width(static_cast<unsigned>(quantized_tokens(product) - 1));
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
           ctas_per_sm(blocks, cluster, target) == ctas_per_sm(blocks, config.split_k, target);
  };
  int cluster_tiles = 1;
  while (serves(2 * cluster_tiles)) cluster_tiles *= 2;
  return cluster_tiles;
}

/// `decode_time` for a kernel that quantizes x for an 8-bit weight. This only ranks.
float predict_fused(const MatmulConfig& config, const Matmul& product, const Target& target) {
  constexpr float kPerChunk = 0.7F;
  /// Four warpgroups have long chunks, but leave no registers for the next kernel.
  constexpr float kFourWarpgroups = 20.0F;
  const int cluster = config.split_k * quantizer_layout(product, config, target).cluster_tiles;
  return decode_time(Scheme::w8a8, product, config, cluster, target) +
         kPerChunk * static_cast<float>(chunks_of(product, config)) +
         (config.warpgroups == kMaxWarpgroups ? kFourWarpgroups : 0.0F);
}

float rank(Scheme scheme, const Matmul& product, const MatmulConfig& config, const Target& target) {
  if (scheme == Scheme::w8a8 && can_quantize(product))
    return predict_fused(config, product, target);
  return decode_time(scheme, product, config, config.split_k, target);
}

}  // namespace

int inbox_bytes(const MatmulConfig& config, int ctas) {
  constexpr int kFragmentOutputs = 16 * 8;
  const int slots = ceil_div(config.tokens * config.channels / kFragmentOutputs, ctas);
  return slots * ctas * k_slices_of(config) * kFragmentOutputs * static_cast<int>(sizeof(float));
}

int resident_ctas(const MatmulConfig& config, Scheme scheme, const Matmul& product) {
  constexpr int kControlBytes = 3584;
  const int inbox =
      config.split_k * k_slices_of(config) > 1 ? inbox_bytes(config, config.split_k) : 0;
  const int bytes = max_of(pipelines_of(config, scheme, product).bytes(), inbox) + kControlBytes;
  return clamped((kSm90SharedBytes + kReservedBytes) / (bytes + kReservedBytes), 1,
                 ctas_with_registers(config, scheme, product));
}

Pipelines pipelines_of(const MatmulConfig& config, Scheme scheme, const Matmul& product) {
  constexpr int kPlainAlignment = 128;
  // Enough of x to cover the latency of L2, beside the stages that the consumers hold.
  constexpr float kLatency = 0.8F;
  const int warpgroups = config.channels / kWarpgroupChannels;
  const float k_tile =
      static_cast<float>(warpgroups) *
      max_of(0.15F, 0.001F * static_cast<float>(config.tokens * activation_bytes(scheme)));
  const int k_slices = k_slices_of(config);
  const int x_stages =
      round_up(static_cast<int>(std::ceil(kLatency / k_tile)) + k_slices + 1, k_slices);
  const bool is_swizzled = scheme != Scheme::gguf && !is_in_fragments(scheme);
  return {
      .w = {config.stages, round_up(weight_stage_bytes(scheme, product.w, config.channels, kTileK),
                                    is_swizzled ? kTileAlignment : kPlainAlignment)},
      .x = {min_of(x_stages, config.stages), config.tokens * kTileK * activation_bytes(scheme)},
      .table_bytes = product.w.is<Nf4>() ? kNf4TableBytes : 0};
}

QuantizerLayout quantizer_layout(const Matmul& product, const MatmulConfig& config,
                                 const Target& target) {
  QuantizerLayout layout{
      .token_bits = token_bits(product),
      .chunk_tiles = chunk_tiles_of(product, config),
      .piece_bytes = static_cast<int>(quantized_tokens(product) | 1) * kPieceBytes};
  // INT8 has no code for NaN, so under a static scale its rows are searched for one.
  if ((product.quantization.is_dynamic || product.x.is<Int8>()) &&
      !product.x.block_scale.present()) {
    if (product.groups.count == 0) layout.cluster_tiles = cluster_tiles_of(product, config, target);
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
  if (scheme == Scheme::w8a8 || product.groups.count > 0) return can_quantize(product);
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

Fastest fastest(Scheme scheme, const Matmul& product, const Target& target, FixedSplitK fixed) {
  Fastest best;
  for_each_config(scheme, product, target, fixed, [&](const MatmulConfig& config) {
    best.consider(config, rank(scheme, product, config, target));
  });
  return best;
}

bool can_combine(const Matmul& product) {
  return product.groups.unsorted.pairs == product.m &&
         product.groups.unsorted.slots <= kMaxCluster && !product.has_integer_sums();
}

/// It ranks a dense product of one tile of tokens, by as many weights as there will be such tiles.
MatmulConfig fastest_grouped(Scheme scheme, const Matmul& product, const Target& target) {
  constexpr int64_t kMostChannels = 1 << 28;
  const Groups& groups = product.groups;
  const int tokens = LikelyGroups(groups).large_group() <= 8 ? 8 : kMaxGroupedTokens;
  const int64_t tiles = LikelyGroups(groups).token_tiles(tokens);
  const int rows = groups.unsorted.pairs == 0 ? tokens : 1;
  // A gate's tile and an up projection's may share a cluster, but the sums do not depend on that.
  const int together = groups.weights.apply ? groups.unsorted.slots : 1;
  // The CTAs that share the search for an amax are the first of their cluster.
  const bool may_split = !(groups.weights.apply && product.quantization.is_pending);
  const auto dense = [&](int channels) {
    Matmul equal = product;
    equal.m = rows;
    equal.n = min_of(round_up(product.n, channels) * tiles, kMostChannels);
    return equal;
  };
  const std::array key = std::to_array<int64_t>({static_cast<int64_t>(scheme), product.w.format,
                                                 int{scales_accumulators(product)}, product.n,
                                                 product.k, rows, tiles, together, int{may_split},
                                                 target.processors, std::lround(target.bandwidth)});
  return cached(key, [&] {
    Fastest best;
    for_each_config_of(tokens, scheme, dense(kWarpgroupChannels), target, std::nullopt,
                       [&](const MatmulConfig& config) {
                         const int cluster = together * config.split_k;
                         if (max_of(cluster, 2 * config.split_k) <= kMaxCluster &&
                             (may_split || config.split_k == 1))
                           best.consider(config, decode_time(scheme, dense(config.channels), config,
                                                             cluster, target));
                       });
    return best.config;
  });
}

MatmulConfig fastest_joined(Scheme scheme, const Matmul& product, const Joined& joined,
                            const Target& target) {
  const auto side_by_side = [&](int channels) {
    Matmul equal = product;
    equal.n = 0;
    for (const int64_t each : joined.channels) equal.n += round_up(each, channels);
    return equal;
  };
  const std::array key = std::to_array<int64_t>(
      {static_cast<int64_t>(scheme), weight_stage_bytes(scheme, product.w, kMaxChannels, kTileK),
       product.w.format, int{scales_accumulators(product)}, product.m, product.k,
       side_by_side(64).n, side_by_side(128).n, side_by_side(192).n, side_by_side(256).n,
       joined.cluster_tiles, joined.least_warps, target.processors, std::lround(target.bandwidth)});
  return cached(key, [&] {
    Fastest best;
    for_each_config(scheme, side_by_side(kWarpgroupChannels), target, std::nullopt,
                    [&](const MatmulConfig& config) {
                      const int cluster = joined.cluster_tiles * config.split_k;
                      // Four warpgroups would leave no registers for the next launch of the layer.
                      if (cluster <= kMaxCluster && 4 * config.warpgroups >= joined.least_warps &&
                          config.warpgroups < kMaxWarpgroups)
                        best.consider(config, decode_time(scheme, side_by_side(config.channels),
                                                          config, cluster, target));
                    });
    return best.config;
  });
}

/// The likeliest, and beyond those the best of each tile and of each split-K.
std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target) {
  constexpr std::size_t kLikeliest = 32;
  std::vector<Fastest> ranked;
  for_each_config(scheme, product, target, fixed_split_k(scheme, product, target),
                  [&](const MatmulConfig& config) {
                    ranked.push_back({config, rank(scheme, product, config, target)});
                  });
  std::ranges::stable_sort(ranked, {}, &Fastest::time);
  std::vector<MatmulConfig> configs;
  for (const Fastest& each : ranked) {
    const MatmulConfig& config = each.config;
    const auto has_its_tile = [&](const MatmulConfig& other) {
      return other.tokens == config.tokens && other.channels == config.channels;
    };
    if (configs.size() < kLikeliest || std::ranges::none_of(configs, has_its_tile) ||
        std::ranges::find(configs, config.split_k, &MatmulConfig::split_k) == configs.end())
      configs.push_back(config);
  }
  return configs;
}

}  // namespace tightbit::cuda::decode
