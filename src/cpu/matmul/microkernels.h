// What the driver and the microkernels agree on: the sizes, the arguments and the tables.
#pragma once

#include "backend/matmul.h"

namespace tightbit::cpu {

// The packed order: one cache line holds a run of four bytes from each of a panel's 16 channels.
inline constexpr int kPanelChannels = 16;
inline constexpr int kRunBytes = 4;
inline constexpr int kLineBytes = kPanelChannels * kRunBytes;
inline constexpr CodeOrder kPackedOrder{kPanelChannels, kRunBytes, kRunBytes};

// A product is cut into groups of channels and, along K, into chunks. A step is what one dot
// product instruction takes from a row: four bytes, which hold four, two or one values. A group's
// expanded chunk is 32 KB, so it stays in the first-level cache.
inline constexpr int kGroupPanels = 4;
inline constexpr int kGroupChannels = kGroupPanels * kPanelChannels;
inline constexpr int kStepBytes = 4;
inline constexpr int kChunkSteps = 128;
inline constexpr int kChunkRowBytes = kChunkSteps * kStepBytes;
inline constexpr int kExpandedPanelBytes = kChunkSteps * kLineBytes;
inline constexpr int kMaxTileTokens = 6;
/// Nibbles that are decoded in registers take shorter chunks: the first-level cache must hold one,
/// its scales, and the next one.
inline constexpr int kNibbleChunkColumns = 256;

/// One chunk of a group's weights. It is cut into segments, within which no scale changes.
struct WeightChunk {
  const uint8_t* panels[kGroupPanels] = {};
  /// The runs of each channel, and those in each full segment. A run of codes takes one line.
  int runs = 0;
  int segment_runs = 0;
  /// [segment][kGroupChannels]. Null if the accumulators are to be added up as they are.
  const float* scales = nullptr;
  /// [segment][kGroupChannels]. Null if the weight has none, or they are taken out afterwards.
  const float* zero_points = nullptr;
  /// In a direct micro-tile, segment i has row `i >> table_shift` of those tables.
  int table_shift = 0;
  /// For ProductKernels::fp4, in place of `scales`: their bytes, in the same order.
  const uint8_t* scale_codes = nullptr;
};

/// One token's share in one segment.
struct TokenSegment {
  float scale = 1.0F;
  /// What an integer accumulator starts from, and what a weight's zero point of one adds to it.
  int32_t start = 0;
  float per_zero_point = 0.0F;
};

/// A few tokens by one chunk.
struct MicroTile {
  WeightChunk w;
  /// Prepared activations, [token][kChunkRowBytes].
  const uint8_t* x = nullptr;
  /// [segment][token], with `segment_stride` entries to a segment.
  const TokenSegment* segments = nullptr;
  int64_t segment_stride = 0;
  /// [token][kGroupChannels], added to: int32 for INT8 by INT8 without block scales, else fp32.
  void* acc = nullptr;
  /// Weights to prefetch from each panel, moving on by `pace` bytes for each run multiplied.
  const uint8_t* ahead[kGroupPanels] = {};
  int pace = 0;
  /// For ProductKernels::fp4: the next chunk's `scale_codes`, and the segments in a row that
  /// share each token's scale.
  const uint8_t* scales_ahead = nullptr;
  int alike_segments = 0;
};

inline constexpr int kLimbColumns = 256;
inline constexpr int kLimbs = 2;
inline constexpr int kLimbBase = 256;

/// A value of a LimbChunk that its limbs cannot hold.
struct Outlier {
  int32_t column;
  float value;
};

/// Part of one token of 16-bit floats, in a form that integer dot products can take without
/// rounding it. Nearly every value is exactly
///
///   (limbs[0] * kLimbBase + limbs[1]) * quantum
///
/// for signed limbs and a power of two. Any other has limbs of zero, and is an outlier.
struct LimbChunk {
  uint8_t limbs[kLimbs][kLimbColumns];
  float quantum;
  int outlier_count;
  Outlier outliers[kLimbColumns];
};

/// `by_tokens[i]` multiplies a micro-tile of i + 1 tokens.
template <class AnyMicroTile>
struct Microkernels {
  int max_tokens = 0;
  void (*by_tokens[kMaxTileTokens])(const AnyMicroTile&) = {};
};

/// The kernels for one kind of codes on one dot product instruction. Empty if there are none.
struct ProductKernels {
  int step_values = 0;
  int run_values = 0;
  /// The longest segment whose accumulators cannot overflow.
  int max_segment_columns = 0;
  /// The code value that a decoded weight of one stands for.
  float quantum = 1.0F;
  /// The most `direct` micro-tiles that beat expanding the chunk.
  int direct_tiles = 1;

  /// Writes one token's values in one chunk as steps, padded with zeros to a whole run.
  void (*prepare)(const void* x, DType dtype, int count, uint8_t* out) = nullptr;
  /// Fills in, from those steps, the integer fields of segments that lie `stride` apart. Null if
  /// nothing reads them.
  void (*start_segments)(const uint8_t* steps, int count, int segment_steps, TokenSegment* out,
                         int64_t stride) = nullptr;

  /// These read codes, and decode them in registers.
  Microkernels<MicroTile> direct;
  /// These also read the bytes of the format's block scales. Empty where that gains nothing.
  Microkernels<MicroTile> fp4;
  /// Adds an outlier's products to one token's accumulators. The chunk's tables must start at its
  /// segment. Null where splitting a token into limbs gains nothing.
  void (*add_outlier)(const WeightChunk& codes, Outlier outlier, float* acc) = nullptr;
  /// Decodes a chunk to [kGroupPanels][kExpandedPanelBytes]. Only float weights can be given
  /// scales, which then multiply them.
  void (*expand)(const WeightChunk& codes, uint8_t* out) = nullptr;
  /// These read what `expand` wrote.
  Microkernels<MicroTile> expanded;
};

/// By the weight's format.
struct Arithmetic {
  ProductKernels symmetric[kFormatCount];
  ProductKernels with_zero_points[kFormatCount];
};

/// The final accumulators of some tokens by one group.
struct Epilogue {
  /// A row has so little of the output that the processor sees no stream in it.
  static constexpr int kRowsAhead = 16;

  /// [token][kGroupChannels]. They are left at zero.
  void* acc = nullptr;
  int64_t first_token = 0;
  int64_t first_channel = 0;
  int tokens = 0;
  int channels = 0;
  /// Each has kGroupChannels entries. The offsets are read only for integer accumulators with zero
  /// points.
  const float* factors = nullptr;
  const float* bias = nullptr;
  const IntegerOffset* offsets = nullptr;
};

}  // namespace tightbit::cpu
