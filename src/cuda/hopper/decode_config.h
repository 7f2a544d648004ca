// How the decode kernel divides a product.
#pragma once

#include <vector>

#include "cuda/matmul/pairings.h"

namespace tightbit::cuda::decode {

inline constexpr int kMaxChannels = 256;
/// The most where partial sums have scales, which the loader warp must fetch.
inline constexpr int kMaxScaledChannels = 128;
inline constexpr int kMaxStages = 24;
inline constexpr int kFetchingWarps = 2;

/// Sums that go in blocks need a second set of registers.
constexpr int max_tokens(Source source) { return folds_scales(source) ? 128 : 64; }

/// The warpgroups for which a multiprocessor has registers.
constexpr int max_groups(Source source, int tokens) {
  const bool is_lean = source == Source::direct || source == Source::pairs;
  return tokens <= (is_lean ? 64 : 32) ? 4 : 2;
}

/// For each thread. With 72, two thread blocks of three warpgroups fit on a multiprocessor.
constexpr int registers(Source source, int tokens) {
  if (max_groups(source, tokens) < 4) return 168;
  if (source == Source::bytes || source == Source::scaled_rows || tokens > 32) return 96;
  return tokens <= 16 ? 72 : 80;
}

int stage_bytes(const MatmulConfig& config, Source source, const Matmul& product);
/// The warpgroups that take turns on the same channels.
int turns_of(const MatmulConfig& config);
int64_t thread_blocks(const Matmul& product, const MatmulConfig& config);

MatmulConfig choose(Source source, const Matmul& product, const Target& target);
std::vector<MatmulConfig> candidates(Source source, const Matmul& product, const Target& target);

}  // namespace tightbit::cuda::decode
