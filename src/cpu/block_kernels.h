// The inner loops of products with GGUF's blocks. Groups of channels and steps are as in kernels.h.
//
// K is cut three ways. A slab is 32 columns, the smallest block. A chunk is eight slabs, the
// largest. A span is the 16 or 32 columns whose products are summed before anything scales them.
#pragma once

#include "cpu/kernels.h"

namespace tightbit::cpu {

inline constexpr int kSlabColumns = 32;
inline constexpr int kChunkSlabs = 8;
inline constexpr int kBlockChunkColumns = kChunkSlabs * kSlabColumns;
inline constexpr int kMaxChunkSpans = 2 * kChunkSlabs;

/// What a token's prepared chunk starts with. Its steps follow.
struct alignas(kLineBytes) TokenTerms {
  /// By slab.
  float scales[kChunkSlabs];
  /// By span: what an integer sum starts from.
  int32_t starts[kMaxChunkSpans];
  /// By group of the weight: the sum of the activations, with their scale.
  float sums[kMaxChunkSpans];
};

/// The scales of one chunk of a group of channels, as the tiles use them.
struct alignas(kLineBytes) ChunkScales {
  /// By span. See Scaled in simd/block_decoders.h.
  uint32_t multipliers[kMaxChunkSpans][kGroupChannels];
  /// By group of the weight.
  float offsets[kMaxChunkSpans][kGroupChannels];
  /// The block's own scale, where the multipliers are only its sub-scales.
  float scales[kGroupChannels];
};

struct BlockChunk {
  const uint8_t* panels[kGroupPanels] = {};
  int slabs = 0;
  /// Filled in by whatever reads the codes.
  ChunkScales* scales = nullptr;
};

/// A few tokens by one chunk.
struct BlockTile {
  BlockChunk w;
  /// Slabs that share the activations' scale: a power of two.
  int segment_slabs = 0;
  /// The groups whose offsets are still to be added.
  int offset_groups = 0;
  /// [token][BlockKernels::token_bytes]
  const uint8_t* x = nullptr;
  /// [token][kGroupChannels], added to.
  float* sums = nullptr;
  /// Weights to prefetch from each panel, moving on by `pace` bytes for each slab multiplied.
  const uint8_t* ahead[kGroupPanels] = {};
  int pace = 0;
};

/// `by_tokens[i]` multiplies a tile of i + 1 tokens.
struct BlockTileKernels {
  int max_tokens = 0;
  void (*by_tokens[kMaxTileTokens])(const BlockTile&) = {};
};

/// The kernels for one format on one dot product instruction.
struct BlockKernels {
  int token_bytes = 0;
  int expanded_panel_bytes = 0;
  /// The groups in a slab that have an offset, unless the weights are given it.
  int slab_offsets = 0;
  /// Whether the activations must be given their scales and zero points, once they are fp32 steps.
  bool folds = false;

  /// Completes a token's chunk, of which only the scales are there.
  void (*prepare)(const void* x, DType dtype, int slabs, uint8_t* chunk) = nullptr;

  /// These read codes, and decode them in registers.
  BlockTileKernels direct;
  /// Adds a stray's products to one token's sums, after one of those has read the chunk. Null where
  /// splitting a token gains nothing.
  void (*add_stray)(const BlockChunk& chunk, Stray stray, float* sums) = nullptr;
  /// Decodes a chunk to [kGroupPanels][expanded_panel_bytes].
  void (*expand)(const BlockChunk& chunk, uint8_t* out) = nullptr;
  /// These read what `expand` wrote.
  BlockTileKernels expanded;
};

/// By the weight's format. Only GGUF's entries are filled in.
struct BlockArithmetic {
  BlockKernels formats[kFormatCount];
};

/// One instruction set's.
struct BlockProducts {
  const BlockArithmetic* int8 = nullptr;
  const BlockArithmetic* fp32 = nullptr;
  /// Null without BF16 dot products.
  const BlockArithmetic* bf16 = nullptr;
};

}  // namespace tightbit::cpu
