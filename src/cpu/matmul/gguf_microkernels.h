// The inner loops of products with GGUF's blocks. Groups of channels and steps are as in kernels.h.
//
// K is cut three ways. A sub-block is 32 columns, the smallest block. A chunk is eight sub-blocks,
// the largest. A slice is the 16 or 32 columns whose products are summed before anything scales
// them.
#pragma once

#include "cpu/kernels.h"

namespace tightbit::cpu {

inline constexpr int kSubBlockColumns = 32;
inline constexpr int kChunkSubBlocks = 8;
inline constexpr int kGgufChunkColumns = kChunkSubBlocks * kSubBlockColumns;
inline constexpr int kMaxChunkSlices = 2 * kChunkSubBlocks;

/// What a token's prepared chunk starts with. Its steps follow.
struct alignas(kLineBytes) TokenHeader {
  /// By sub-block.
  float scales[kChunkSubBlocks];
  /// By slice: what an integer accumulator starts from.
  int32_t starts[kMaxChunkSlices];
  /// By group of the weight: the sum of the activations, with their scale.
  float sums[kMaxChunkSlices];
};

/// The scales of one chunk of a group of channels, as the micro-tiles use them.
struct alignas(kLineBytes) ChunkScales {
  /// By slice. See Scaled in simd/block_decoders.h.
  uint32_t multipliers[kMaxChunkSlices][kGroupChannels];
  /// By group of the weight.
  float offsets[kMaxChunkSlices][kGroupChannels];
  /// The block's own scale, where the multipliers are only its sub-scales.
  float scales[kGroupChannels];
};

struct GgufChunk {
  const uint8_t* panels[kGroupPanels] = {};
  int sub_blocks = 0;
  /// Filled in by whatever reads the codes.
  ChunkScales* scales = nullptr;
};

/// A few tokens by one chunk.
struct GgufMicroTile {
  GgufChunk w;
  /// Slabs that share the activations' scale: a power of two.
  int segment_sub_blocks = 0;
  /// The groups whose offsets are still to be added.
  int offset_groups = 0;
  /// [token][GgufKernels::token_bytes]
  const uint8_t* x = nullptr;
  /// [token][kGroupChannels], added to.
  float* acc = nullptr;
  /// Weights to prefetch from each panel, moving on by `pace` bytes for each sub-block multiplied.
  const uint8_t* ahead[kGroupPanels] = {};
  int pace = 0;
};

/// The kernels for one format on one dot product instruction.
struct GgufKernels {
  int token_bytes = 0;
  int expanded_panel_bytes = 0;
  /// The groups in a sub-block that have an offset, unless the weights are given it.
  int sub_block_offsets = 0;
  /// Whether the activations must be given their scales and zero points, once they are fp32 steps.
  bool folds = false;

  /// Completes a token's chunk, of which only the scales are there.
  void (*prepare)(const void* x, DType dtype, int sub_blocks, uint8_t* chunk) = nullptr;

  /// These read codes, and decode them in registers.
  Microkernels<GgufMicroTile> direct;
  /// Adds an outlier's products to one token's accumulators, after one of those has read the chunk.
  /// Null where splitting a token into limbs gains nothing.
  void (*add_outlier)(const GgufChunk& chunk, Outlier outlier, float* acc) = nullptr;
  /// Decodes a chunk to [kGroupPanels][expanded_panel_bytes].
  void (*expand)(const GgufChunk& chunk, uint8_t* out) = nullptr;
  /// These read what `expand` wrote.
  Microkernels<GgufMicroTile> expanded;
};

/// By the weight's format. Only GGUF's entries are filled in.
struct GgufArithmetic {
  GgufKernels formats[kFormatCount];
};

/// One instruction set's.
struct GgufProducts {
  const GgufArithmetic* int8 = nullptr;
  const GgufArithmetic* fp32 = nullptr;
  /// Null without BF16 dot products.
  const GgufArithmetic* bf16 = nullptr;
};

}  // namespace tightbit::cpu
