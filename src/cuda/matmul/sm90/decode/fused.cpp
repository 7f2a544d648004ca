#include "cuda/matmul/sm90/decode/fused.h"

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/tensor_map.h"

namespace tightbit::cuda::decode {
namespace {

/// One that takes all the products, with the same MmaTraits.
std::optional<Scheme> scheme_of(const FusedProducts& job) {
  for (const Scheme scheme : {Scheme::w4a16, Scheme::w8a16, Scheme::gguf}) {
    const auto fits = [&](const Matmul& product) {
      return !product.is_empty() && scheme_accepts(scheme, product) &&
             scales_accumulators(product) == scales_accumulators(job.products[0]);
    };
    if (std::ranges::all_of(job.products, fits)) return scheme;
  }
  return std::nullopt;
}

/// Each half of a single weight must start a panel.
bool can_activate(const FusedProducts& job) {
  const std::span<const Matmul> products = job.products;
  if (products.size() == 1)
    return products[0].n % (has_halves(job) ? 2 * fragments::kTileRows : 2) == 0;
  return has_halves(job) && products.size() == 2 && products[0].n == products[1].n;
}

/// Its tiles are copied by whole pieces of 16 bytes.
bool can_add(const FusedProducts& job) {
  const auto has_whole_pieces = [](const Matmul& product) {
    return 2 * product.n % kTensorMapAlignment == 0;
  };
  return !job.activation && has_aligned_rows(job.residual, kTensorMapAlignment) &&
         std::ranges::all_of(job.products, has_whole_pieces);
}

int norm_segments(const Matmul& product) {
  return static_cast<int>(product.m * ceil_div(product.k, kNormSegment));
}

}  // namespace

std::vector<int64_t> channels_of(const FusedProducts& job) {
  if (has_halves(job) && job.products.size() == 1)
    return std::vector<int64_t>(2, job.products[0].n / 2);
  std::vector<int64_t> channels;
  for (const Matmul& product : job.products) channels.push_back(product.n);
  return channels;
}

const Matmul& widest(Scheme scheme, const FusedProducts& job) {
  return *std::ranges::max_element(job.products, {}, [&](const Matmul& product) {
    return std::pair(weight_stage_bytes(scheme, product.w, kMaxChannels, kTileK),
                     product.w.is<Nf4>());
  });
}

Fusion fusion_of(const FusedProducts& job, const Target& target) {
  const Matmul& first = job.products[0];
  const bool is_aligned_x = is_aligned(first.x.data, kTensorMapAlignment) &&
                            first.x.stride % kTensorMapAlignment == 0 &&
                            first.x.stride >= first.x.row_bytes(first.k) &&
                            first.x.row_bytes(first.k) % kTensorMapAlignment == 0;
  if (!target.features.include(kHopperDecodeW4A16.needs) || first.m > kMaxFusedTokens ||
      job.products.size() > FusedProducts::kMost || !is_aligned_x || !scheme_of(job) ||
      (job.activation && !can_activate(job)) || (job.residual.data != nullptr && !can_add(job)))
    return Fusion::none;
  const bool normalizes = job.norm.present() && is_aligned(job.norm.weight, kTensorMapAlignment) &&
                          norm_segments(first) <= kMaxNormSegments && !scales_accumulators(first);
  return normalizes ? Fusion::all : Fusion::all_but_norm;
}

void launch_fused(const FusedProducts& job, const Queue& queue) {
  const Scheme scheme = scheme_of(job).value_or(Scheme::w4a16);
  const Matmul& product = widest(scheme, job);
  const MatmulConfig config =
      fastest_joined(scheme, product,
                     {.channels = channels_of(job),
                      .cluster_tiles = has_halves(job) ? 2 : 1,
                      .least_warps = job.norm.present() ? norm_segments(product) : 0},
                     queue.target);
  if (scheme == Scheme::gguf) return launch_fused<Scheme::gguf>(job, config, queue);
  if (scheme == Scheme::w8a16) return launch_fused<Scheme::w8a16>(job, config, queue);
  launch_fused<Scheme::w4a16>(job, config, queue);
}

}  // namespace tightbit::cuda::decode
