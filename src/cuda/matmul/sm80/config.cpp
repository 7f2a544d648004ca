#include "cuda/matmul/sm80/config.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/matmul/common/cached.h"
#include "cuda/matmul/generic/outliers.h"
#include "cuda/matmul/sm80/cost_model.h"

namespace tightbit::cuda::mma {
namespace {

constexpr int kWarpgroupWarps = 4;
constexpr int kMaxSplitK = 8;
/// Any shorter, a share would be all prologue.
constexpr int kLeastShare = 4;

int64_t k_tiles_of(const Matmul& product) { return ceil_div(product.k, kTileK); }

/// It depends on the weight alone, and fills the GPU with one tile of tokens.
int invariant_split_k(const Matmul& product, const Target& target) {
  const int64_t fitting = target.processors / ceil_div(product.n, kMaxChannels / 2);
  return static_cast<int>(
      clamped<int64_t>(min_of(fitting, k_tiles_of(product) / kLeastShare), 1, kMaxSplitK));
}

/// Calls `body` with that tile whole, and with each way of cutting K that would fill more SMs.
template <class Body>
void for_each_cut(const Variant& variant, MatmulConfig config, const Matmul& product,
                  const Target& target, const Body& body) {
  const bool is_dense = product.groups.count == 0;
  if (is_dense && target.batch_invariant && !product.has_integer_sums())
    config.split_k = invariant_split_k(product, target);
  body(config);
  if (!is_dense || target.batch_invariant) return;
  const Layout layout = layout_of(variant, product, config);
  const int64_t wave = int64_t{target.processors} * resident_ctas(variant, layout, target);
  const int64_t tiles = TileScheduler(product, config).tiles();
  const int64_t most =
      min_of<int64_t>(k_tiles_of(product) / max_of(kLeastShare, layout.k_slices), kMaxSplitK);
  // The parts may take as much room as 16-bit copies of both operands would.
  const auto if_there_is_room = [&] {
    if (scratch_bytes(variant.scheme, product, config, target) <=
        2 * (product.m + product.n) * product.k)
      body(config);
  };
  int64_t last = 1;
  for (const int64_t ctas : {int64_t{target.processors}, wave}) {
    config.split_k = static_cast<int>(min_of(ctas / tiles, most));
    if (config.split_k > last) if_there_is_room();
    last = max_of<int64_t>(last, config.split_k);
  }
  if (!variant.has_stream_k()) return;
  config.split_k = config.stream_k = 1;
  const bool leaves_many_idle = tiles % wave != 0 && 5 * (tiles % wave) < 4 * wave;
  if (most > 1 && leaves_many_idle && 3 * tiles > wave && tiles < 8 * wave) if_there_is_room();
}

template <class Body>
void for_each_config_of(int tokens, Scheme scheme, const Matmul& product, const Target& target,
                        const Body& body) {
  const Variant variant = variant_for(scheme, product, tokens);
  const int step = variant.warp_channels();
  const bool may_slice = !target.batch_invariant || product.has_integer_sums();
  const int64_t most_slices =
      may_slice ? min_of<int64_t>(ceil_div(product.k, variant.stage_k()), kMaxSlices) : 1;
  // With a single slice, even the narrowest weight needs a tile for a whole warpgroup.
  const int most_channels = static_cast<int>(
      clamped<int64_t>(round_up(product.n, step), kWarpgroupWarps * step, kMaxChannels));
  for (int channels = step; channels <= most_channels; channels += step) {
    int slices = 0;
    for (int warps = kWarpgroupWarps; warps <= variant.max_warps(); warps += kWarpgroupWarps) {
      if (warps * step / channels == slices) continue;
      slices = warps * step / channels;
      if (slices > most_slices) break;
      for (int stages = kMinStages; stages <= kMaxStages; ++stages) {
        const MatmulConfig config{.tokens = tokens,
                                  .channels = channels,
                                  .split_k = 1,
                                  .stages = stages,
                                  .warpgroups = warps / kWarpgroupWarps};
        if (layout_of(variant, product, config).bytes > shared_bytes_of(target)) break;
        for_each_cut(variant, config, product, target, body);
      }
    }
  }
}

/// Calls `body` with each configuration that is worth a thought, and its time.
template <class Body>
void for_each_config(Scheme scheme, const Matmul& product, const Target& target, const Body& body) {
  const int64_t rows =
      product.groups.count > 0 ? LikelyGroups(product.groups).large_group() : product.m;
  int last = 0;
  for (const int most : {8, 16, 24, 32, 48, 64, 96, 128}) {
    const Variant variant = variant_for(scheme, product, most);
    // Many tokens gain nothing from the narrowest tiles.
    if (variant.width < most || (most < 64 && rows > (most > 8 ? 32 : 8) * most)) continue;
    const auto even = static_cast<int>(ceil_div(rows, ceil_div(rows, most)));
    const int tokens = round_up(even, kFragmentTokens);
    if (std::exchange(last, tokens) == tokens) continue;
    for_each_config_of(tokens, scheme, product, target, [&](const MatmulConfig& config) {
      body(Ranked{config,
                  estimate_time(variant_for(scheme, product, tokens), product, config, target)});
    });
  }
}

auto key_of(Scheme scheme, const Matmul& product, const Target& target) {
  const Groups& groups = product.groups;
  return std::to_array<int64_t>(
      {static_cast<int64_t>(scheme), product.w.format, int{scales_accumulators(product)},
       int{product.has_integer_sums()}, product.m, product.n, product.k, groups.count,
       groups.likely_rows, groups.unsorted.pairs, target.processors, std::lround(target.bandwidth),
       target.capability, target.shared_bytes, int{target.batch_invariant}});
}

}  // namespace

Variant variant_for(Scheme scheme, const Matmul& product, int tokens) {
  const bool is_block_scaled =
      scheme == Scheme::w8a8 && is_among(product.w.format, BlockScaledFormats{});
  const bool is_fp8 = scheme == Scheme::w8a8 && !product.w.is<Int8>() && !is_block_scaled;
  const bool promotes = is_fp8 || (!folds_scales(scheme) && scales_accumulators(product));
  Variant found{scheme, promotes, is_block_scaled, 0};
  for (const int width : kWidths) {
    if (found.width < tokens && Variant{scheme, promotes, is_block_scaled, width}.exists())
      found.width = width;
  }
  return found;
}

Layout layout_of(const Variant& variant, const Matmul& product, const MatmulConfig& config) {
  const int channel_warps = config.channels / variant.warp_channels();
  Layout layout{.channel_warps = FastDivisor(channel_warps),
                .k_slices = config.warpgroups * kWarpgroupWarps / channel_warps,
                .stages = config.stages};
  layout.pass_rows = kWarpRowsAtOnce * channel_warps;
  layout.steps_ahead = (layout.stages - 1) * layout.k_slices;
  layout.steps = static_cast<int>(ceil_div(product.k, variant.stage_k()));
  layout.whole_steps = static_cast<int>(product.k / variant.stage_k());
  const int warps = layout.warps();
  layout.stage_channels = round_up(warps * variant.warp_channels(), fragments::kTileRows);
  layout.x_offset = round_up(
      weight_stage_bytes(variant.scheme, product.w, layout.stage_channels, variant.stage_k()),
      kTileK);
  const bool has_spare_rows = variant.strips() == 1 && product.groups.count == 0;
  const int rows = has_spare_rows
                       ? static_cast<int>(min_of<int64_t>(product.m, config.tokens))
                       : round_up(config.tokens, variant.run_fragments() * kFragmentTokens);
  layout.box_bytes = rows * kTileK;
  layout.scales_offset = layout.x_offset + layout.k_slices * variant.boxes() * layout.box_bytes;
  constexpr int kFloatBytes = sizeof(float);
  int scales =
      variant.promotes ? warps * (variant.warp_channels() + variant.width) * kFloatBytes : 0;
  if (variant.is_block_scaled)
    scales = (warps * variant.warp_channels() + layout.k_slices * rows) * kScaleWordBytes;
  layout.stage_bytes = round_up(layout.scales_offset + scales, kTileK);
  layout.last_stage = (layout.stages - 1) * layout.stage_bytes;
  const int epilogue_bytes =
      warps * variant.warp_channels() * min_of(config.tokens, kStagedTokens) * kFloatBytes;
  layout.bytes = kControlBytes + max_of(layout.stages * layout.stage_bytes, epilogue_bytes);
  return layout;
}

Schedule schedule_of(const Variant& variant, const Matmul& product, const MatmulConfig& config,
                     const Target& target) {
  constexpr int kBandTokens = 1024;
  if (product.groups.count > 0) {
    const TileScheduler walk = schedule_groups(product, config);
    return {walk, static_cast<int>(walk.tiles())};
  }
  Schedule schedule{TileScheduler(product, config, {.band_rows = kBandTokens})};
  schedule.token_tiles = FastDivisor(ceil_div(product.m, config.tokens));
  schedule.has_one_band = schedule.walk.has_one_band();
  const int64_t tiles = schedule.walk.tiles();
  const int64_t k_tiles = k_tiles_of(product);
  if (config.stream_k != 0) {
    const int64_t wave = int64_t{target.processors} *
                         resident_ctas(variant, layout_of(variant, product, config), target);
    schedule.cut_tiles = static_cast<int>(tiles % wave);
    schedule.span = FastDivisor(k_tiles);
    schedule.share =
        FastDivisor(max_of<int64_t>(ceil_div(tiles % wave * k_tiles, wave), kLeastShare));
  } else if (config.split_k > 1) {
    schedule.cut_tiles = static_cast<int>(tiles);
    schedule.share = FastDivisor(ceil_div(k_tiles, config.split_k));
    schedule.span = FastDivisor(round_up<int64_t>(k_tiles, schedule.share.value()));
  }
  schedule.whole_tiles = static_cast<int>(tiles - schedule.cut_tiles);
  return schedule;
}

int shared_bytes_of(const Target& target) { return max_of(target.shared_bytes, kSm80SharedBytes); }

int resident_ctas(const Variant& variant, const Layout& layout, const Target& target) {
  constexpr int kReservedBytes = 1024;
  // A kernel that numbers its barriers at run time reserves all 16, and these SMs have 24.
  if (target.capability >= 110) return 1;
  return min_of(variant.max_warps() / round_up(layout.warps(), kWarpgroupWarps),
                (shared_bytes_of(target) + kReservedBytes) / (layout.bytes + kReservedBytes));
}

Ranked fastest(Scheme scheme, const Matmul& product, const Target& target) {
  return cached(key_of(scheme, product, target), [&] {
    Ranked best{{}, std::numeric_limits<float>::infinity()};
    for_each_config(scheme, product, target, [&](const Ranked& each) {
      if (each.time < best.time) best = each;
    });
    return best;
  });
}

/// The likeliest, and beyond those the best with each size of tile and each way of cutting K.
std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target) {
  constexpr std::size_t kLikeliest = 5;
  return cached(key_of(scheme, product, target), [&] {
    std::vector<Ranked> ranked;
    for_each_config(scheme, product, target, [&](const Ranked& each) { ranked.push_back(each); });
    std::ranges::stable_sort(ranked, {}, &Ranked::time);
    std::vector<MatmulConfig> configs;
    for (const Ranked& each : ranked) {
      const auto is_new = [&](const auto& trait) {
        return std::ranges::find(configs, trait(each.config), trait) == configs.end();
      };
      if (configs.size() < kLikeliest || is_new([](const MatmulConfig& c) { return c.tokens; }) ||
          is_new([](const MatmulConfig& c) { return c.split_k > 1 ? 2 : c.stream_k; }))
        configs.push_back(each.config);
    }
    return configs;
  });
}

int quantized_bytes(const Matmul& product, const MatmulConfig& config, const Target& target) {
  constexpr int64_t kMostValues = 16'384;
  const PendingQuantization& pending = product.quantization;
  const int64_t bytes = round_up(product.k, kTileK);
  // A token takes two trips to L2, so a second one would cost what the launch does.
  if (product.m > 1 || !pending.is_pending || !pending.is_dynamic ||
      pending.dtype == DType::float32 || product.x.block_scale.present() ||
      product.has_zero_points() || product.k % kPieceBytes != 0 || bytes > kMostValues ||
      config.split_k > 1 || config.stream_k != 0)
    return 0;
  const Variant variant = variant_for(Scheme::w8a8, product, config.tokens);
  const bool fits = layout_of(variant, product, config).bytes + bytes <= shared_bytes_of(target);
  return variant.may_quantize() && fits ? static_cast<int>(bytes) : 0;
}

bool outliers_pay(const Matmul& product, const Target& target) {
  const OutlierTimes times{fastest(Scheme::w8a8, of_low_limbs(product), target).time,
                           static_cast<float>(product.n * product.k) / bandwidth_of(target)};
  return time_with_outliers(product, times) < fastest(Scheme::w8a16, product, target).time;
}

int64_t scratch_bytes(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                      const Target& target) {
  const Schedule schedule =
      schedule_of(variant_for(scheme, product, config.tokens), product, config, target);
  return (schedule.sharing_ctas() + schedule.cut_tiles) * config.tokens * config.channels *
         int64_t{sizeof(float)};
}

}  // namespace tightbit::cuda::mma
