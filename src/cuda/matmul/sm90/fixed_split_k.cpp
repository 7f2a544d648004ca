#include "cuda/matmul/sm90/fixed_split_k.h"

#include <cmath>

#include "cuda/matmul/common/cached.h"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/prefill/config.h"

namespace tightbit::cuda {
namespace {

/// The product of the times of a few batches, from small to large.
double cost_of(int split_k, Scheme scheme, Matmul product, const Target& target) {
  product.quantization = {};
  double cost = 1.0;
  for (const int tokens : {1, 4, 16, 48, 128, 400, 2000}) {
    product.m = tokens;
    float time = decode::fastest(scheme, product, target, split_k).time;
    if (prefill::accepts(scheme, product))
      time = min_of(time, prefill::fastest(scheme, product, target, split_k).time);
    cost *= time;
  }
  return cost;
}

}  // namespace

FixedSplitK fixed_split_k(Scheme scheme, const Matmul& product, const Target& target) {
  if (!target.batch_invariant || product.has_integer_sums()) return std::nullopt;
  if (scheme == Scheme::w16a16) return 1;
  const Operand& w = product.w;
  const std::array key = std::to_array<int64_t>(
      {static_cast<int64_t>(scheme), w.format,
       weight_stage_bytes(scheme, w, decode::kMaxChannels, kTileK),
       int{applies_to_accumulators(w.block_scale)}, w.block_scale.block_rows,
       int{product.x.block_scale.present()}, int{applies_to_accumulators(product.x.block_scale)},
       static_cast<int64_t>(product.x.dtype), int{product.may_round_weight}, product.n, product.k,
       target.processors, std::lround(target.bandwidth)});
  return cached(key, [&] {
    int best = 1;
    double least = std::numeric_limits<double>::infinity();
    for (const int split_k : decode::kSplitK) {
      if (split_k > ceil_div(product.k, kTileK)) break;
      if (const double cost = cost_of(split_k, scheme, product, target); cost < least)
        std::tie(best, least) = std::pair(split_k, cost);
    }
    return best;
  });
}

}  // namespace tightbit::cuda
