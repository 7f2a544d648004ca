// The prefill kernel's tile sizes, clusters and stream-K.
//
// A tile has 128 "rows" from `wgmma`'s A operand and 64 to 256 "columns" from its B operand. A is x
// in W8A8, and otherwise the weight. The CTAs of a cluster share their columns.
#pragma once

#include <span>
#include <vector>

#include "cuda/matmul/sm90/cost_model.h"
#include "cuda/matmul/sm90/fixed_split_k.h"
#include "cuda/runtime.h"

namespace tightbit::cuda::prefill {

inline constexpr int kRows = 128;
inline constexpr int kMaxColumns = 256;
inline constexpr int kMaxCluster = 2;
/// Products with no more tokens than this are left to the decode kernel.
inline constexpr int kMaxDecodeTokens = 64;

/// Promotion needs a second set of accumulators, so a decoded weight then meets fewer tokens.
inline constexpr int kMaxPromotedTokens = 128;

// The widths of W8A8 beside 256.
inline constexpr int kFewestChannels = 64;
/// Wider tiles leave no registers to hold a K tile's converted accumulators.
inline constexpr int kMostConvertedChannels = 128;
/// The channels that must share their block scales.
inline constexpr int kScaledChannels = 128;
/// Its parts would straddle the blocks of a weight's scales.
inline constexpr int kUnscaledChannels = 192;

/// Bands this tall keep the tiles in flight to a squarish patch, whose operands stay in L2.
constexpr Raster raster(bool tokens_are_rows) {
  return {.tokens_are_rows = tokens_are_rows, .band_rows = 2048, .shifts_last_tile = true};
}

/// Whether block scales have a pipeline of their own. E5M2 is too rare to have kernels without it.
inline bool loads_block_scales(Scheme scheme, const Matmul& product) {
  return scheme == Scheme::w8a8 && (product.has_block_scales() || product.w.is<Fp8E5m2>());
}

/// The others have no registers for it.
constexpr bool has_stream_k(Scheme scheme, bool loads_scales) {
  return !loads_scales && scheme != Scheme::w4a8;
}

/// Serial split-K needs another set of accumulators, and so has tiles of this width. The rarer
/// schemes do without it.
inline constexpr int kSerialColumns = 128;
constexpr bool has_serial_split_k(Scheme scheme, int format, bool promotes) {
  if (scheme == Scheme::w8a8) return format == kFormatId<Fp8E4m3>;
  return scheme == Scheme::w4a16 || scheme == Scheme::gguf ||
         (scheme == Scheme::w8a16 && !promotes);
}

struct StreamKWorkspace {
  /// One for each CTA: that of the tile which it starts and does not finish.
  uint32_t* counters = nullptr;
  /// Two tiles of accumulators for each CTA.
  void* parts = nullptr;
};

/// Enough for a product of any size, as one configuration may serve several.
int64_t stream_k_bytes(const MatmulConfig& config, const Target& target);
/// Clears the counters, if any tile is streamed.
StreamKWorkspace start_stream_k(const TileScheduler& scheduler, std::byte* scratch,
                                const Queue& queue);

bool accepts(Scheme scheme, const Matmul& product);
/// Its time is infinite if there is no kernel for that split.
Fastest fastest(Scheme scheme, const Matmul& product, const Target& target, FixedSplitK fixed);
MatmulConfig choose(Scheme scheme, const Matmul& product, const Target& target);
std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target);
bool outruns_decode(Scheme scheme, const Matmul& product, const Target& target);
/// Whether rounding the activations of `floats`, and then multiplying `codes`, is faster.
bool outliers_pay(const Matmul& floats, const Matmul& codes, const Target& target);

}  // namespace tightbit::cuda::prefill
