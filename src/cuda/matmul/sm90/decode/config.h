// The decode kernel's tile sizes, split-K, sliced-K and stages.
#pragma once

#include <vector>

#include "cuda/matmul/sm90/cost_model.h"

namespace tightbit::cuda::decode {

inline constexpr int kMaxTokens = 128;
inline constexpr int kMaxChannels = 256;
/// The most with block scales, which a producer warp must copy.
inline constexpr int kMaxScaledChannels = 128;
inline constexpr int kMaxStages = 32;
/// A warpgroup holds on to one stage until it has started on its next.
inline constexpr int kMinStagesPerSlice = 2;
inline constexpr int kProducerWarps = 2;
inline constexpr int kMaxCluster = 8;
/// Of an SM's shared memory, for each CTA.
inline constexpr int kReservedBytes = 1024;

/// The most tokens that the kernel may quantize for itself.
inline constexpr int kMaxQuantizedTokens = 16;
inline constexpr int kPieceBytes = 16;
/// The threads that quantize one token's K tile.
inline constexpr int kSharers = 4;

/// Whether a kernel also takes narrower tiles than it was compiled for: of 8 tokens, or of any
/// multiple of 16. None does that quantizes x.
constexpr bool has_any_width(Scheme scheme) { return scheme != Scheme::w4a8; }

/// The warpgroups for which an SM has registers.
constexpr int max_warpgroups(Scheme scheme, int tokens) {
  const bool is_lean = scheme == Scheme::w8a8 || scheme == Scheme::w4a16 || scheme == Scheme::w4a4;
  return tokens <= (is_lean ? 64 : 32) ? 4 : 2;
}

/// For each thread. With 72, two CTAs of three warpgroups fit on an SM. A
/// kernel that both decodes the weight and holds floats of x would spill with so few.
constexpr int registers(Scheme scheme, int tokens, bool fuses_quant) {
  if (max_warpgroups(scheme, tokens) < 4) return 168;
  if (scheme == Scheme::wna16 || tokens > 32) return 96;
  if (scheme == Scheme::w8a16) return tokens > 16 ? 96 : 80;
  return tokens > 16 || (fuses_quant && scheme == Scheme::w4a8) ? 80 : 72;
}

/// Activations that the kernel has quantized for itself, as ActivationQuantizer describes them.
struct QuantizerLayout {
  /// The tokens, rounded up to two to this power.
  int token_bits = 0;
  /// The K tiles of a chunk: as many as the consumers hold in registers at once.
  int chunk_tiles = 0;
  /// The CTAs that share the search for an amax over all of K. 0 if none is needed.
  int amax_ctas = 0;
  /// The output tiles that join one cluster for the sake of that search.
  int cluster_tiles = 1;
  /// Whether one chunk is all of K, so that each CTA can search it alone.
  bool holds_row = false;
  /// Of all tokens, padded so that neighbouring pieces fall in different banks.
  int piece_bytes = 0;
  // Offsets from the codes.
  int scales = 0;
  int largest = 0;
  int bytes = 0;
};

QuantizerLayout quantizer_layout(const Matmul& product, const MatmulConfig& config,
                                 const Target& target);
/// Whether the kernel does the pending quantization of x.
bool quantizes_activations(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                           const Target& target);

struct Pipeline {
  int stages = 0;
  int stage_bytes = 0;

  [[nodiscard]] TB_HD int bytes() const { return stages * stage_bytes; }
};

/// A configuration's `stages` are the weight's. x has as many at most.
struct Pipelines {
  Pipeline w;
  Pipeline x;

  [[nodiscard]] int bytes() const { return w.bytes() + x.bytes(); }
};

Pipelines pipelines_of(const MatmulConfig& config, Scheme scheme, const Matmul& product);
/// The warpgroups that share the same channels, by sliced-K.
int k_slices_of(const MatmulConfig& config);

/// The CTAs that fit on an SM at once.
int resident_ctas(const MatmulConfig& config, Scheme scheme, const Matmul& product);

Fastest fastest(Scheme scheme, const Matmul& product, const Target& target);
/// For a product with groups. It does not depend on whether that activates its outputs.
MatmulConfig fastest_grouped(Scheme scheme, const Matmul& product, const Target& target);
std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target);

}  // namespace tightbit::cuda::decode
