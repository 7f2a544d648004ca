// How the decode kernel divides a product.
#pragma once

#include <vector>

#include "cuda/matmul/pairings.h"

namespace tightbit::cuda::decode {

inline constexpr int kMaxTokens = 128;
inline constexpr int kMaxChannels = 256;
/// The most where partial sums have scales, which the loader warp must fetch.
inline constexpr int kMaxScaledChannels = 128;
inline constexpr int kMaxStages = 24;
/// A warpgroup holds on to one stage until it has started on its next.
inline constexpr int kMinStagesPerTurn = 2;
inline constexpr int kFetchingWarps = 2;
inline constexpr int kMaxCluster = 8;

/// The most tokens that the kernel may quantize for itself.
inline constexpr int kMaxRoundedTokens = 16;
inline constexpr int kPieceBytes = 16;
/// The threads that quantize one token's depth block.
inline constexpr int kSharers = 4;

/// The warpgroups for which a multiprocessor has registers.
constexpr int max_groups(Source source, int tokens) {
  const bool is_lean = source == Source::direct || source == Source::pairs;
  return tokens <= (is_lean ? 64 : 32) ? 4 : 2;
}

/// For each thread. With 72, two thread blocks of three warpgroups fit on a multiprocessor. A
/// kernel that both decodes the weight and holds floats of x would spill with so few.
constexpr int registers(Source source, int tokens, bool rounds) {
  if (max_groups(source, tokens) < 4) return 168;
  if (source == Source::bytes || source == Source::scaled_rows || tokens > 32) return 96;
  return tokens > 16 || (rounds && source == Source::quads) ? 80 : 72;
}

/// Activations that the kernel has quantized for itself, as RoundedActivations describes them.
struct RoundedLayout {
  /// The tokens, rounded up to two to this power.
  int token_bits = 0;
  /// The depth blocks that the threads hold at once.
  int stretch = 0;
  /// The thread blocks that share the search for a scale that spans all of K. 0 if there is none.
  int measurers = 0;
  /// The tiles of channels that join one cluster for the sake of that search.
  int peers = 1;
  /// Whether one stretch is all of K, so that each thread block can search it alone.
  bool holds_row = false;
  /// Of all tokens, padded so that neighbouring pieces fall in different banks.
  int piece_bytes = 0;
  // Offsets from the codes.
  int scales = 0;
  int largest = 0;
  int bytes = 0;
};

RoundedLayout rounded_layout(const Matmul& product, const MatmulConfig& config,
                             const Target& target);
/// Whether the kernel does the product's pending rounding.
bool rounds_activations(Source source, const Matmul& product, const MatmulConfig& config,
                        const Target& target);

int stage_bytes(const MatmulConfig& config, Source source, const Matmul& product);
/// The warpgroups that take turns on the same channels.
int turns_of(const MatmulConfig& config);
int64_t thread_blocks(const Matmul& product, const MatmulConfig& config);

MatmulConfig choose(Source source, const Matmul& product, const Target& target);
std::vector<MatmulConfig> candidates(Source source, const Matmul& product, const Target& target);

}  // namespace tightbit::cuda::decode
