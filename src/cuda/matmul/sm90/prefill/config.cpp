#include "cuda/matmul/sm90/prefill/config.h"

#include "cuda/matmul/generic/outliers.h"
#include "cuda/matmul/sm90/decode/config.h"

namespace tightbit::cuda::prefill {
namespace {

/// Calls `body(columns)` with each width that the product's kernels have.
template <class Body>
void for_each_width(Scheme scheme, const Matmul& product, const Body& body) {
  constexpr int kFewestTokens = 64;
  const Operand& w = product.w;
  if (scheme == Scheme::w8a8) {
    const bool is_scaled = loads_block_scales(scheme, product);
    if (!is_scaled || !w.is<Int8>()) body(kMaxColumns);
    if (!is_scaled) body(kUnscaledChannels);
    body(kMostConvertedChannels);
    body(kFewestChannels);
  } else if (scheme == Scheme::w4a8) {
    const bool has_two_limbs = w.is<Nvfp4>() && !product.may_round_weight;
    if (!has_two_limbs) body(kMaxColumns);
    body(kMaxPromotedTokens);
  } else if (scheme == Scheme::w8a16 && scales_accumulators(product) &&
             product.x.dtype != DType::bfloat16) {
    body(kMaxPromotedTokens);
  } else {
    for_each_token_tile(product.m, kFewestTokens, kMaxColumns, body);
  }
}

template <class Body>
void for_each_config(Scheme scheme, const Matmul& product, const Target& target, FixedSplitK fixed,
                     const Body& body) {
  /// The last to finish a tile reads all its parts, so they must be few.
  constexpr int kMostParts = 4;
  const bool tokens_are_rows = scheme == Scheme::w8a8;
  // With bfloat16 this kernel would multiply codes by their block scales, as decode does not.
  if (fixed && scheme == Scheme::w8a16 && scales_accumulators(product) &&
      product.x.dtype != DType::float16)
    return;
  if (const int split_k = fixed.value_or(1); split_k > 1) {
    if (!has_serial_split_k(scheme, product.w.format, scales_accumulators(product))) return;
    static_assert(kSerialColumns == kRows);
    for (const int cluster : {kMaxCluster, 1})
      body(
          MatmulConfig{.tokens = kRows, .channels = kRows, .split_k = split_k, .cluster = cluster});
    return;
  }
  for_each_width(scheme, product, [&](int columns) {
    for (const int cluster : {kMaxCluster, 1}) {
      MatmulConfig config{.tokens = tokens_are_rows ? kRows : columns,
                          .channels = tokens_are_rows ? columns : kRows,
                          .cluster = cluster};
      body(config);
      if (fixed) continue;
      config.stream_k = 1;
      const TileScheduler scheduler(product, config, raster(tokens_are_rows), target);
      // The workspace stays within a 16-bit copy of the operands.
      const bool has_room =
          stream_k_bytes(config, target) + product.m * product.k <= 2 * product.n * product.k;
      if (has_room && has_stream_k(scheme, loads_block_scales(scheme, product)) &&
          scheduler.streamed_tiles() > 0 &&
          kMostParts * scheduler.stream_share() >= ceil_div(product.k, kTileK))
        body(config);
    }
  });
}

/// Infinite for many waves, in which a persistent grid always wins.
float least_decode_time(Scheme scheme, const Matmul& product, const Target& target,
                        FixedSplitK fixed) {
  constexpr int kMostWaves = 2;
  const bool is_large =
      product.m > kRows && ceil_div(product.m, kRows) * ceil_div(product.n, kRows) >
                               int64_t{kMostWaves} * target.processors;
  return is_large ? Fastest().time : decode::fastest(scheme, product, target, fixed).time;
}

}  // namespace

bool accepts(Scheme scheme, const Matmul& product) {
  if (product.m <= kMaxDecodeTokens || !scheme_accepts(scheme, product)) return false;
  if (scheme != Scheme::w8a8)
    return folds_scales(scheme) || !applies_to_accumulators(product.x.block_scale);
  const int64_t scale_rows = product.w.block_scale.block_rows;
  return scale_rows == ScaleTable::kUndivided || scale_rows % kScaledChannels == 0;
}

Fastest fastest(Scheme scheme, const Matmul& product, const Target& target, FixedSplitK fixed) {
  Fastest best;
  for_each_config(scheme, product, target, fixed, [&](const MatmulConfig& config) {
    best.consider(config, prefill_time(scheme, product, config, target));
  });
  return best;
}

MatmulConfig choose(Scheme scheme, const Matmul& product, const Target& target) {
  return fastest(scheme, product, target, fixed_split_k(scheme, product, target)).config;
}

std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target) {
  std::vector<MatmulConfig> configs;
  for_each_config(scheme, product, target, fixed_split_k(scheme, product, target),
                  [&](const MatmulConfig& config) { configs.push_back(config); });
  return configs;
}

bool outruns_decode(Scheme scheme, const Matmul& product, const Target& target) {
  const FixedSplitK fixed = fixed_split_k(scheme, product, target);
  return fastest(scheme, product, target, fixed).time <
         least_decode_time(scheme, product, target, fixed);
}

bool outliers_pay(const Matmul& floats, const Matmul& codes, const Target& target) {
  const float time = time_with_outliers(floats, {fastest(Scheme::w8a8, codes, target, {}).time,
                                                 weight_time(Scheme::w8a8, codes, target)});
  return time < fastest(Scheme::w8a16, floats, target, {}).time &&
         time < least_decode_time(Scheme::w8a16, floats, target, {});
}

}  // namespace tightbit::cuda::prefill
