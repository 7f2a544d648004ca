// The decode kernel for `fused_linear`: up to three weights, and the steps around their products.
#pragma once

#include "backend/decoder.h"
#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda::decode {

/// The columns of one token that a consumer warp normalizes.
inline constexpr int kNormSegment = 1024;
inline constexpr int kMaxNormSegments = 8;

Fusion fusion_of(const FusedProducts& job, const Target& target);
void launch_fused(const FusedProducts& job, const Queue& queue);

/// Whether a cluster holds a tile of the gate and the matching one of the up projection.
inline bool has_halves(const FusedProducts& job) {
  return job.activation && job.activation->gate == Activation::Gate::first_half;
}

/// The channels of each weight, or of each half of one, that has tiles of its own.
std::vector<int64_t> channels_of(const FusedProducts& job);

/// The product whose stages are the largest.
const Matmul& widest(Scheme scheme, const FusedProducts& job);

/// Each scheme's file instantiates this.
template <Scheme S>
void launch_fused(const FusedProducts& job, const MatmulConfig& config, const Queue& queue);

}  // namespace tightbit::cuda::decode
