// The arguments and tables of the inner loops that encode and dequantize codes with tables of
// scales.
#pragma once

#include "formats/scaling.h"

namespace tightbit::cpu {

/// How far ahead of its reads a conversion prefetches. It covers the next row of most matrices, so
/// that memory is busy while a row that was just measured is being encoded.
inline constexpr int kConversionLookahead = 8192;
/// Measuring a long block, and dequantizing, make one pass, and need less.
inline constexpr int kMeasureLookahead = 2048;
inline constexpr int kDequantizeLookahead = 2048;

/// Consecutive elements of a row, in blocks of `block` elements of which the last may be partial.
struct RowSegment {
  int64_t count = 0;
  int64_t block = 0;
  /// For encoding: the bytes from each value to one that is to be prefetched.
  int64_t lookahead = kConversionLookahead;
  /// Whether the output may be written past the caches. It must then start a cache line, and the
  /// thread must pass a full fence before another reads it.
  bool streams = false;
};

/// The most blocks in a row segment: a multiple of any vector's lanes.
inline constexpr int kMaxBlocks = 256;

/// A Range, and a Scaling, for each block of a row segment. Neither is initialised.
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
  float error_factor = 0.0F;
  Scaling scalings[kMaxCandidates];
  uint64_t errors[kMaxCandidates] = {};
};

/// Null for a format with no vector codec.
struct CodecKernels {
  void (*encode)(const void* x, RowSegment segment, const Scalings& scalings,
                 uint8_t* codes) = nullptr;
  void (*dequantize)(const uint8_t* codes, RowSegment segment, const Scalings& scalings,
                     float global_scale, void* out) = nullptr;
  /// Adds the errors of `count` consecutive values to the trial's.
  void (*add_errors)(const void* x, int64_t count, Trial& trial) = nullptr;
};

}  // namespace tightbit::cpu
