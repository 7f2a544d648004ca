// The tiles and stages of the grouped kernel.
#pragma once

#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda::grouped {

/// A tile has two blocks of channels: a gate's and the up projection's, or else neighbours.
inline constexpr int kBlocks = 2;
inline constexpr int kBlockChannels = 128;
inline constexpr int kMaxTokens = 128;
inline constexpr int kMaxStages = 16;

/// Narrow tiles need few registers. Two CTAs then share an SM, and hide each other's latencies.
/// With 8-bit codes that would leave each too few stages.
constexpr bool has_narrow_kernel(Scheme scheme) {
  return scheme == Scheme::w4a16 || scheme == Scheme::w4a8;
}
inline constexpr int kNarrowTokens = 32;
constexpr int pipeline_bytes(bool is_narrow) { return (is_narrow ? 96 : 208) * 1024; }
/// A decoded weight meets up to so many rows on `mma.sync`.
inline constexpr int kMmaTokens = 8;

/// Decoded bytes leave no registers for a third set of many accumulators.
constexpr int max_tokens(Scheme scheme, bool promotes) {
  return scheme == Scheme::w8a16 && promotes ? 96 : kMaxTokens;
}

/// Each width of tile has a mainloop for each of the scheme's decoders. Those with many have few.
constexpr int least_tokens(Scheme scheme) {
  return scheme == Scheme::gguf || scheme == Scheme::w8a16 ? 32 : 16;
}

/// The next width after this one.
constexpr int wider(Scheme scheme, bool promotes, int tokens) {
  if (scheme == Scheme::w8a16 && promotes) return max_tokens(scheme, promotes);
  if (least_tokens(scheme) > 16) return 2 * tokens;
  return tokens + (tokens < 96 ? 16 : 32);
}

/// A stage is one K tile: x, and then each block of the weight.
struct StageLayout {
  /// Of 128 bytes of each token.
  int box_bytes;
  int x_bytes;
  int block_bytes;
  int bytes;
  int count;

  StageLayout(Scheme scheme, const Operand& w, int tokens);
};

/// Whether that scheme's tiles of so many tokens have a kernel for two CTAs on an SM.
bool is_narrow(Scheme scheme, int tokens);

/// Whether the groups are large enough, or many enough, to do without the decode kernel's split-K.
/// Under batch invariance they must.
bool fills_gpu(const Matmul& product, const Target& target);
/// Zero where the order of the groups does not matter: see Params.
int usual_rows(Scheme scheme, const Matmul& product);
MatmulConfig choose(Scheme scheme, const Matmul& product);

}  // namespace tightbit::cuda::grouped
