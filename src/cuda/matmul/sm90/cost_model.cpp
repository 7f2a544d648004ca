#include "cuda/matmul/sm90/cost_model.h"

#include <cmath>

#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/prefill/config.h"

namespace tightbit::cuda {
namespace {

constexpr int kWarpgroupChannels = 64;

/// A time that grows with some size, such as the columns of `wgmma`'s B operand.
struct Line {
  float fixed;
  float slope;

  [[nodiscard]] float at(float size) const { return fixed + slope * size; }
};

/// Each is for one K tile.
struct SchemeCosts {
  /// What 64 channels take of an SM: to decode, and on the tensor cores.
  float decoding;
  float multiplying;
  /// What they take one warpgroup, with nothing to overlap.
  Line latency;
  /// The same two for the prefill kernel's 128 rows.
  float prefill_multiplying;
  Line prefill_latency;
};

SchemeCosts costs_of(Scheme scheme, const Operand& w) {
  switch (scheme) {
    case Scheme::w8a8:
      return {0.119F, 0.000588F, {0.148F, 0.00143F}, 0.00232F, {0.0784F, 0.000831F}};
    case Scheme::w8a16:
      if (w.is<Int8>()) return {0.186F, 0.00218F, {0.177F, 0.00116F}, 0.00395F, {0.485F, 0.00304F}};
      return {0.193F, 0.00247F, {0.177F, 0.00117F}, 0.0045F, {0.547F, 0.00291F}};
    case Scheme::w4a16:
    case Scheme::w4a4:
    case Scheme::w16a16:
      if (w.is<Nf4>()) return {0.139F, 0.00248F, {0.245F, 0.000266F}, 0.00446F, {0.515F, 0.003F}};
      return {0.147F, 0.00211F, {0.171F, 0.000551F}, 0.00446F, {0.397F, 0.00235F}};
    case Scheme::gguf:
      return {0.175F, 0.00223F, {0.208F, 0.000706F}, 0.00414F, {0.554F, 0.0023F}};
    // These two are estimates.
    case Scheme::w4a8:
      return {0.16F, 0.000848F, {0.3F, 0.00128F}, 0.003F, {0.25F, 0.000825F}};
    case Scheme::wna16:
      return {0.3F, 0.00284F, {0.5F, 0.00157F}, 0.00482F, {0.8F, 0.00289F}};
  }
  return {};
}

/// Where two bounds are near, they hold each other up.
template <class... Times>
float soft_max(Times... times) {
  return std::sqrt(std::sqrt((... + (times * times * times * times))));
}

float bytes_time(double bytes, const Target& target) {
  constexpr float kH100Bandwidth = 3.35e6F;
  return static_cast<float>(bytes) / (target.bandwidth > 0.0F ? target.bandwidth : kH100Bandwidth);
}

double weight_bytes(Scheme scheme, const Matmul& product) {
  return static_cast<double>(product.n) * static_cast<double>(product.k) *
         weight_stage_bytes(scheme, product.w, kSwizzleRows, kTileK) / (kSwizzleRows * kTileK);
}

float memory_time(Scheme scheme, const Matmul& product, const Target& target) {
  return weight_time(scheme, product, target) +
         bytes_time(2.0 * static_cast<double>(product.m * product.n), target);
}

}  // namespace

int64_t ctas_per_sm(int64_t ctas, int cluster, const Target& target) {
  if (cluster <= 2) return ceil_div(ctas, target.processors);
  // A cluster stays within one GPC, and those differ in size. Most hold only two clusters of six.
  const bool spills_over = cluster == 6 && 11 * ctas > 8 * int64_t{target.processors};
  return max_of<int64_t>(ceil_div(ctas, max_of(target.processors * 17 / 20, 1)),
                         spills_over ? 2 : 1);
}

float weight_time(Scheme scheme, const Matmul& product, const Target& target) {
  constexpr float kOverPeak = 0.972F;
  return kOverPeak * bytes_time(weight_bytes(scheme, product), target);
}

float decode_time(Scheme scheme, const Matmul& product, const MatmulConfig& config, int cluster,
                  const Target& target) {
  // For each 100 kB into one SM, and into the average one.
  constexpr float kFeed = 0.24F;
  constexpr float kL2 = 0.453F;
  constexpr float kWeightLatency = 1.34F;
  constexpr float kXLatency = 1.11F;
  /// A dependent grid finds room on idle SMs first, and may put more than their share there.
  const float crowding = cluster > 2 ? 0.0123F : 0.0142F;
  /// Of the time of wider tiles, on `mma.sync`.
  constexpr float kFewTokens = 0.792F;
  constexpr float kLaunch = 0.132F;
  // For each wave.
  constexpr float kWave = 0.329F;
  constexpr float kCluster = 0.362F;
  constexpr float kPerSplit = 0.0234F;
  constexpr float kLargeCluster = 0.0611F;
  constexpr float kPerSlice = 0.296F;
  // For each 64 channels of a CTA, and each 4096 of its accumulators.
  constexpr float kPerChannels = 0.175F;
  constexpr float kPerAccumulators = 0.418F;
  constexpr Line kPerSharedAccumulators{0.464F, 0.0334F};
  // Where the next grid has no room to start early, and where it has.
  constexpr Line kColdStart{0.989F, 0.00265F};
  constexpr float kHeadStart = 0.126F;

  /// What crowding costs a mainloop of any kind, with a cluster and beyond that without.
  constexpr Line kCrowded{0.0185F, 0.124F};
  /// More shares of the mainloop: with one warpgroup on an SM, and with room there for many CTAs.
  constexpr float kLoneWarpgroup = 0.0269F;
  constexpr float kManyResidents = 0.0491F;
  /// What copying a K tile's block scales takes one warp, where the consumers are quick and where
  /// not.
  constexpr float kCopying = 0.316F;
  constexpr float kHiddenCopying = 0.1F;
  /// And what waiting for them adds to a warpgroup's.
  constexpr float kScaling = 0.0127F;

  // How much longer a decoding warpgroup takes for waiting on its MMAs is an estimate.
  const float if_scaled = scheme == Scheme::w8a16 || config.tokens > 16 ? kHiddenCopying : kCopying;
  const float copying = scales_accumulators(product) && !folds_scales(scheme) ? if_scaled : 0.0F;
  const float promoting = copying > 0.0F && scheme == Scheme::w8a16 ? 1.5F : 1.0F;

  const SchemeCosts costs = costs_of(scheme, product.w);
  const decode::Pipelines pipelines = decode::pipelines_of(config, scheme, product);
  const int64_t grid = TileScheduler(product, config).ctas();
  const auto ctas = static_cast<float>(grid);
  const auto sms = static_cast<float>(target.processors);
  const auto per_sm = static_cast<float>(ctas_per_sm(grid, cluster, target));
  const auto resident = static_cast<float>(decode::resident_ctas(config, scheme, product));
  const float waves = std::ceil(per_sm / resident);
  const auto slices = static_cast<float>(decode::k_slices_of(config));
  const auto k_tiles = static_cast<float>(ceil_div(ceil_div(product.k, kTileK), config.split_k));
  const auto tokens = static_cast<float>(config.tokens);
  const float groups = static_cast<float>(config.channels) / kWarpgroupChannels;

  const float idle = min_of(1.0F, 8.0F * (1.0F - ctas / (sms * per_sm)));
  const float load = per_sm + crowding * idle * clamped(resident - per_sm, 0.0F, per_sm);
  const float few = config.tokens == 8 && activation_bytes(scheme) == 2 ? kFewTokens : 1.0F;
  const int64_t x_bytes =
      min_of<int64_t>(config.tokens, product.m) * kTileK * activation_bytes(scheme);
  const float fed = k_tiles * static_cast<float>(pipelines.w.stage_bytes + x_bytes) / 1e5F;
  const auto round_trips = [&](const decode::Pipeline& pipeline) {
    const auto stages = static_cast<float>(pipeline.stages);
    return waves * max_of(k_tiles - stages, 0.0F) / (stages - slices);
  };
  const float memory = memory_time(scheme, product, target);
  const float mainloop = soft_max(
      memory,
      load * k_tiles * groups * std::hypot(few * costs.decoding, costs.multiplying * tokens),
      waves * k_tiles * copying,
      waves * std::ceil(k_tiles / slices) * promoting *
          Line{few * costs.latency.fixed + (copying > 0.0F ? kScaling : 0.0F), costs.latency.slope}
              .at(tokens),
      kFeed * fed * load, kL2 * fed * ctas / sms, kWeightLatency * round_trips(pipelines.w),
      kXLatency * round_trips(pipelines.x));

  const bool is_split = config.split_k > 1;
  const float per_wave = kWave + kPerSlice * slices +
                         kPerSplit * static_cast<float>(config.split_k) +
                         (is_split ? kCluster : 0.0F) + (cluster > 2 ? kLargeCluster : 0.0F);
  const float shared =
      is_split ? kPerSharedAccumulators.at(static_cast<float>(config.split_k - 2)) : 0.0F;
  const float per_cta =
      groups * (kPerChannels + tokens * slices / 64 * (kPerAccumulators + shared));
  const float room = clamped(resident * sms / ctas - 1.0F, 0.0F, 1.0F);
  const float prefetched = min_of(static_cast<float>(config.stages) / k_tiles, 1.0F) * memory;
  const float slowdown = 1.0F + (per_sm * groups * slices == 1.0F ? kLoneWarpgroup : 0.0F) +
                         (resident > 2.0F ? kManyResidents : 0.0F) +
                         kCrowded.at(cluster == 1 ? 1.0F : 0.0F) * idle *
                             clamped(resident - per_sm, 0.0F, 2.0F) / per_sm;
  return kLaunch + mainloop * slowdown + waves * per_wave + per_sm * per_cta +
         (1.0F - room) * kColdStart.at(min_of(memory, 20.0F)) - room * kHeadStart * prefetched;
}

float prefill_time(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                   const Target& target) {
  constexpr float kLaunch = 2.67F;
  constexpr float kCluster = 0.118F;
  constexpr float kWithoutMulticast = 0.0176F;
  /// Idle SMs leave the others more power.
  constexpr float kIdleGain = 0.176F;
  // By the share of the widest tile.
  constexpr Line kEpilogue{0.501F, 2.01F};
  constexpr Line kFixUp{2.47F, 3.96F};
  constexpr float kFurtherPart = 2.61F;
  /// For each 100 kB into the average SM.
  constexpr float kL2 = 0.891F;
  // Streamed tiles do not go through K together, so only L2 lets them share operands. It starts to
  // miss at so many megabytes, and so many more bring it to this share.
  constexpr float kCachedMegabytes = 23.5F;
  constexpr float kFurtherMegabytes = 57.5F;
  constexpr float kMostMisses = 0.192F;
  /// What the whole tiles after those lose, as they are out of step too.
  constexpr float kOutOfStep = 0.115F;

  const SchemeCosts costs = costs_of(scheme, product.w);
  const bool tokens_are_rows = scheme == Scheme::w8a8;
  const TileScheduler scheduler(product, config, prefill::raster(tokens_are_rows), target);
  const auto columns = static_cast<float>(tokens_are_rows ? config.channels : config.tokens);
  const auto tiles = static_cast<float>(scheduler.tiles());
  const float fill = tiles / static_cast<float>(max_of(target.processors / config.cluster, 1));
  const bool streams = config.stream_k != 0;
  const float waves = streams ? fill : std::ceil(fill);
  const float k_tiles = waves * static_cast<float>(ceil_div(product.k, kTileK));

  const float idle = streams ? 0.0F : max_of(1.0F - fill, 0.0F);
  const float multiplying = costs.prefill_multiplying * columns * (1.0F - kIdleGain * idle);
  const float latency = costs.prefill_latency.at(columns);
  // These two hold each other up less.
  const float k_tile = std::sqrt(soft_max(multiplying * multiplying, latency * latency)) *
                       (config.cluster == 1 ? 1.0F + kWithoutMulticast : 1.0F);

  const double w_row = weight_bytes(scheme, product) / static_cast<double>(product.n);
  const auto x_row = static_cast<double>(product.k * activation_bytes(scheme));
  const double cluster_bytes = prefill::kRows * config.cluster * (tokens_are_rows ? x_row : w_row) +
                               columns * (tokens_are_rows ? w_row : x_row);
  const auto megabytes = static_cast<float>(
      (w_row * static_cast<double>(product.n) + x_row * static_cast<double>(product.m)) / 1e6);
  const float misses =
      kMostMisses * clamped((megabytes - kCachedMegabytes) / kFurtherMegabytes, 0.0F, 1.0F);
  const float rereading =
      misses * bytes_time(static_cast<double>(scheduler.streamed_tiles()) * cluster_bytes, target);
  const float feeding =
      kL2 * waves * (1.0F - idle) * static_cast<float>(cluster_bytes / config.cluster / 1e5);
  const float width = columns / prefill::kMaxColumns;
  const float fix_up = kFixUp.at(width) + kFurtherPart * width * max_of(1.0F / fill - 1.0F, 0.0F);
  return kLaunch + (config.cluster > 1 ? kCluster : 0.0F) +
         soft_max(memory_time(scheme, product, target) + rereading,
                  k_tiles * k_tile * (streams && fill > 2.0F ? 1.0F + kOutOfStep : 1.0F), feeding) +
         std::ceil(fill) * kEpilogue.at(width) + (streams ? fix_up : 0.0F);
}

}  // namespace tightbit::cuda
