// The decode kernel's tile sizes, split-K, sliced-K and stages.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "cuda/matmul/sm90/cost_model.h"
#include "cuda/matmul/sm90/fixed_split_k.h"

namespace tightbit::cuda::decode {

inline constexpr int kMaxChannels = 256;
/// The most with block scales, which a producer warp must copy.
inline constexpr int kMaxScaledChannels = 128;
inline constexpr int kMaxStages = 32;
/// A warpgroup holds on to one stage until it has started on its next.
inline constexpr int kMinStagesPerSlice = 2;
inline constexpr int kProducerWarps = 2;
inline constexpr int kMaxCluster = 8;
inline constexpr std::array kSplitK{1, 2, 3, 4, 6, kMaxCluster};
/// Of an SM's shared memory, for each CTA.
inline constexpr int kReservedBytes = 1024;

/// The most tokens that the kernel may quantize for itself.
inline constexpr int kMaxQuantizedTokens = 16;
inline constexpr int kPieceBytes = 16;
/// The threads that quantize one token's K tile.
inline constexpr int kSharers = 4;

/// A grouped product with more tokens to a group takes another kernel.
inline constexpr int kMaxGroupedTokens = 16;
inline constexpr int kGroupedRegisters = 96;
/// With more tokens, `fused_linear` launches each product and each step by itself.
inline constexpr int kMaxFusedTokens = 16;

/// Each width of tile has a kernel of its own: 8 tokens, or any multiple of 16. To save code, the
/// rarer schemes have only the powers of two.
constexpr bool has_width(Scheme scheme, int tokens) {
  const bool is_rare = scheme == Scheme::w4a8 || scheme == Scheme::wna16;
  return std::has_single_bit(static_cast<unsigned>(tokens)) || (tokens % 16 == 0 && !is_rare);
}

/// As many as leave room for the stages of x, and registers for the decoder. Decoded bytes leave
/// none for a second set of many accumulators.
constexpr int max_tokens(Scheme scheme, bool promotes) {
  if (scheme == Scheme::w8a16) return promotes ? 64 : 192;
  if (scheme == Scheme::w4a16 || scheme == Scheme::w4a4) return 192;
  return scheme == Scheme::gguf ? 160 : 128;
}

/// What decides a kernel's need for registers.
struct Variant {
  Scheme scheme;
  int tokens;
  bool promotes;
  bool fuses_quant = false;
};

/// For each thread. An SM has room for 28 warps with 72, 24 with 80, 20 with 96, 16 with 128, and
/// 12 with 168.
constexpr int registers(const Variant& variant) {
  const auto [scheme, tokens, promotes, fuses_quant] = variant;
  int others = 64;
  if (scheme == Scheme::w8a8) others = 32;
  if (scheme == Scheme::w8a16) others = promotes ? 64 : 72;
  if (scheme == Scheme::wna16) others = 80;
  if (scheme == Scheme::gguf && tokens > 32) others = 80;
  if (scheme == Scheme::w4a8) others = fuses_quant ? 64 : 56;
  for (const int count : {72, 80, 96, 128}) {
    if ((promotes ? tokens : tokens / 2) + others <= count) return count;
  }
  return 168;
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

  /// For NF4's table, which follows the stages.
  int table_bytes = 0;

  [[nodiscard]] TB_HD int table_offset() const { return w.bytes() + x.bytes(); }
  [[nodiscard]] int bytes() const { return table_offset() + table_bytes; }
};

Pipelines pipelines_of(const MatmulConfig& config, Scheme scheme, const Matmul& product);
/// The warpgroups that share the same channels, by sliced-K.
int k_slices_of(const MatmulConfig& config);

/// Of the inbox in which a CTA gets the parts to add up, if that many share a tile's fragments.
int inbox_bytes(const MatmulConfig& config, int ctas);

/// The CTAs that fit on an SM at once.
int resident_ctas(const MatmulConfig& config, Scheme scheme, const Matmul& product);

Fastest fastest(Scheme scheme, const Matmul& product, const Target& target, FixedSplitK fixed);
/// For a product with groups.
MatmulConfig fastest_grouped(Scheme scheme, const Matmul& product, const Target& target);
/// Whether one cluster can hold all the pairs of a token.
bool can_combine(const Matmul& product);

/// For an INT8 weight, and an x that has for each K tile 128 low limbs and then 128 high ones.
inline constexpr int kMaxLimbTokens = 128;
MatmulConfig choose_for_limbs(Matmul product, const Target& target);
void launch_limbs(const Matmul& product, const MatmulConfig& config, const Queue& queue);

/// Several weights in one launch.
struct Joined {
  std::vector<int64_t> channels;
  /// The tiles that share a cluster.
  int cluster_tiles = 1;
  int least_warps = 0;
};

/// For weights that are at most as large, channel for channel, as the product's.
MatmulConfig fastest_joined(Scheme scheme, const Matmul& product, const Joined& joined,
                            const Target& target);
std::vector<MatmulConfig> candidates(Scheme scheme, const Matmul& product, const Target& target);

}  // namespace tightbit::cuda::decode
