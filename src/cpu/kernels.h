// The inner loops, as a table with one copy for each instruction set. Everything outside isa/ and
// simd/ is built for the baseline processor, and reaches vector code only through such tables.
#pragma once

#include "backend/matmul.h"
#include "formats/scaling.h"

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

template <class... Fs>
constexpr int count_of(FormatList<Fs...> /*list*/) {
  return sizeof...(Fs);
}
inline constexpr int kFormatCount = count_of(Registry{});

/// Tables by float type are indexed by the DType.
inline constexpr int kFloatTypes = 3;
static_assert(static_cast<int>(DType::bfloat16) == kFloatTypes - 1);

/// One chunk of a group's weights. It is cut into segments, within which no scale changes.
struct WeightChunk {
  const uint8_t* panels[kGroupPanels] = {};
  /// The runs of each channel, and those in each full segment. A run of codes takes one line.
  int runs = 0;
  int segment_runs = 0;
  /// [segment][kGroupChannels]. Null if the sums are to be added up as they are.
  const float* scales = nullptr;
  /// [segment][kGroupChannels]. Null if the weight has none, or they are taken out afterwards.
  const float* zero_points = nullptr;
  /// In a direct tile, segment i has row `i >> table_shift` of those tables.
  int table_shift = 0;
  /// For ProductKernels::coded, in place of `scales`: their bytes, in the same order.
  const uint8_t* scale_codes = nullptr;
};

/// One token's share in one segment.
struct TokenSegment {
  float scale = 1.0F;
  /// What an integer sum starts from, and what each unit of the weight's zero point adds to it.
  int32_t start = 0;
  float per_zero_point = 0.0F;
};

/// A few tokens by one chunk.
struct Tile {
  WeightChunk w;
  /// Prepared activations, [token][kChunkRowBytes].
  const uint8_t* x = nullptr;
  /// [segment][token], with `segment_stride` entries to a segment.
  const TokenSegment* segments = nullptr;
  int64_t segment_stride = 0;
  /// [token][kGroupChannels], added to: int32 for INT8 by INT8 without block scales, else fp32.
  void* sums = nullptr;
  /// Weights to prefetch from each panel, moving on by `pace` bytes for each run multiplied.
  const uint8_t* ahead[kGroupPanels] = {};
  int pace = 0;
  /// For ProductKernels::coded: the next chunk's `scale_codes`, and the segments in a row that
  /// share each token's scale.
  const uint8_t* scales_ahead = nullptr;
  int alike_segments = 0;
};

inline constexpr int kSplitColumns = 256;
inline constexpr int kDigits = 2;
inline constexpr int kDigitBase = 256;

/// A value of a SplitChunk that its digits cannot hold.
struct Stray {
  int32_t column;
  float value;
};

/// Part of one token of 16-bit floats, in a form that integer dot products can take without
/// rounding it. Nearly every value is exactly
///
///   (digits[0] * kDigitBase + digits[1]) * unit
///
/// for signed digits and a power of two. Any other has digits of zero, and is a stray.
struct SplitChunk {
  uint8_t digits[kDigits][kSplitColumns];
  float unit;
  int stray_count;
  Stray strays[kSplitColumns];
};

/// `by_tokens[i]` multiplies a tile of i + 1 tokens.
struct TileKernels {
  int max_tokens = 0;
  void (*by_tokens[kMaxTileTokens])(const Tile&) = {};
};

/// The kernels for one kind of codes on one dot product instruction. Empty if there are none.
struct ProductKernels {
  int step_values = 0;
  int run_values = 0;
  /// The longest segment whose sums cannot overflow.
  int max_segment_columns = 0;
  /// The code value that a decoded weight of one stands for.
  float unit = 1.0F;

  /// Writes one token's values in one chunk as steps, padded with zeros to a whole run.
  void (*prepare)(const void* x, DType dtype, int count, uint8_t* out) = nullptr;
  /// Fills in, from those steps, the integer fields of segments that lie `stride` apart. Null if
  /// nothing reads them.
  void (*start_segments)(const uint8_t* steps, int count, int segment_steps, TokenSegment* out,
                         int64_t stride) = nullptr;

  /// These read codes, and decode them in registers.
  TileKernels direct;
  /// These also read the bytes of the format's block scales. Empty where that gains nothing.
  TileKernels coded;
  /// Adds a stray's products to one token's sums. The chunk's tables must start at its segment.
  /// Null where splitting a token gains nothing.
  void (*add_stray)(const WeightChunk& codes, Stray stray, float* sums) = nullptr;
  /// Decodes a chunk to [kGroupPanels][kExpandedPanelBytes]. Only float weights can be given
  /// scales, which then multiply them.
  void (*expand)(const WeightChunk& codes, uint8_t* out) = nullptr;
  /// These read what `expand` wrote.
  TileKernels expanded;
};

/// By the weight's format.
struct Arithmetic {
  ProductKernels symmetric[kFormatCount];
  ProductKernels with_zero_points[kFormatCount];
};

/// The finished sums of some tokens by one group.
struct Epilogue {
  /// A row has so little of the output that the processor sees no stream in it.
  static constexpr int kRowsAhead = 16;

  /// [token][kGroupChannels]. They are left at zero.
  void* sums = nullptr;
  int64_t first_token = 0;
  int64_t first_channel = 0;
  int tokens = 0;
  int channels = 0;
  /// Each has kGroupChannels entries. The offsets are read only for integer sums with zero points.
  const float* factors = nullptr;
  const float* bias = nullptr;
  const IntegerOffset* offsets = nullptr;
};

/// How far ahead of its reads a conversion prefetches. It covers the next row of most matrices, so
/// that memory is busy while a row that was just measured is being encoded.
inline constexpr int kConversionLookahead = 8192;
/// Measuring a long block, and dequantizing, make one pass, and need less.
inline constexpr int kMeasureLookahead = 2048;
inline constexpr int kDequantizeLookahead = 2048;

/// Consecutive elements of a row, in blocks of `block` elements of which the last may be partial.
struct Stretch {
  int64_t count = 0;
  int64_t block = 0;
  /// For encoding: the bytes from each value to one that is to be prefetched.
  int64_t lookahead = kConversionLookahead;
  /// Whether the output may be written past the caches. It must then start a cache line, and the
  /// thread must pass a full fence before another reads it.
  bool streams = false;
};

/// The most blocks in a stretch: a multiple of any vector's lanes.
inline constexpr int kMaxBlocks = 256;

/// A Range, and a Scaling, for each block of a stretch. Neither is initialised.
struct Ranges {
  float lowest[kMaxBlocks];
  float highest[kMaxBlocks];
};
struct Scalings {
  float scales[kMaxBlocks];
  int32_t zero_points[kMaxBlocks];
};

/// The scalings that the "mse" rule tries for one block, and their errors so far.
struct Trial {
  static constexpr int kMaxCandidates = 16;
  /// The squared errors of this many values fit 32 bits.
  static constexpr int kMaxValues = 128;

  int candidates = 0;
  float global_scale = 1.0F;
  float error_units = 0.0F;
  Scaling scalings[kMaxCandidates];
  uint64_t errors[kMaxCandidates] = {};
};

/// Null for a format with no vector codec.
struct CodecKernels {
  void (*encode)(const void* x, Stretch stretch, const Scalings& scalings,
                 uint8_t* codes) = nullptr;
  void (*dequantize)(const uint8_t* codes, Stretch stretch, const Scalings& scalings,
                     float global_scale, void* out) = nullptr;
  /// Adds the errors of `count` consecutive values to the trial's.
  void (*add_errors)(const void* x, int64_t count, Trial& trial) = nullptr;
};

struct FloatKernels {
  /// Widens each block's range to hold its values. If `symmetric`, only their magnitudes count.
  /// The ranges after the last block's, up to a whole vector, are read and written too.
  void (*measure)(const void* x, Stretch stretch, bool symmetric, Ranges& ranges) = nullptr;
  void (*widen)(const void* x, int count, float* out) = nullptr;
  /// Takes up to kSplitColumns values. Null if nothing has an `add_stray`, and for fp32.
  void (*split)(const void* x, int count, SplitChunk& out) = nullptr;
  void (*finish)(const Matmul& product, const Epilogue& epilogue) = nullptr;
  CodecKernels codecs[kFormatCount];
};

/// Between consecutive entries of a table of scales and their values.
struct ScaleKernels {
  /// Prefetches as many bytes from `ahead` as it reads.
  void (*widen)(const void* entries, int count, float* out, const void* ahead) = nullptr;
  void (*narrow)(const float* scales, int count, void* entries) = nullptr;
};
inline constexpr int kScaleCodings = static_cast<int>(ScaleCoding::e8m0) + 1;

struct Kernels {
  Arithmetic int8;
  /// Empty without BF16 dot products.
  Arithmetic bf16;
  Arithmetic fp32;
  FloatKernels floats[kFloatTypes];
  ScaleKernels scales[kScaleCodings];
  void (*widen_zero_points)(ZeroPointEntries kind, const void* entries, int count,
                            float* out) = nullptr;
  /// By format: `choose_scaling` for each of `count` blocks.
  void (*choose[kFormatCount])(const Ranges& ranges, int count, const ScalePolicy& policy,
                               float global_scale, Scalings& out) = {};

  int32_t (*sum_codes)(const int8_t* codes, int64_t count) = nullptr;
  /// Between up to kPanelChannels rows of `bytes` bytes and one panel. Packing writes the padding.
  void (*pack_panel)(const uint8_t* rows, int64_t stride, int count, int64_t bytes,
                     uint8_t* panel) = nullptr;
  void (*unpack_panel)(const uint8_t* panel, int count, int64_t bytes, uint8_t* rows,
                       int64_t stride) = nullptr;

  [[nodiscard]] TB_INLINE const FloatKernels& of(DType dtype) const {
    return floats[static_cast<int>(dtype)];
  }
  [[nodiscard]] TB_INLINE const ScaleKernels& of(ScaleEntries entries) const {
    return scales[static_cast<int>(entries.coding)];
  }
};

}  // namespace tightbit::cpu
