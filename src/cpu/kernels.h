// The inner loops, as a table with one copy for each instruction set. Everything outside isa/ and
// simd/ is built for the baseline processor, and reaches vector code only through such tables.
#pragma once

#include "cpu/convert/kernels.h"
#include "cpu/matmul/microkernels.h"

namespace tightbit::cpu {

/// Tables by float type are indexed by the DType.
inline constexpr int kFloatTypes = 3;
static_assert(static_cast<int>(DType::bfloat16) == kFloatTypes - 1);

struct FloatKernels {
  /// Widens each block's range to hold its values. If `symmetric`, only their magnitudes count.
  /// The ranges after the last block's, up to a whole vector, are read and written too.
  void (*measure)(const void* x, RowSegment segment, bool symmetric, Ranges& ranges) = nullptr;
  void (*widen)(const void* x, int count, float* out) = nullptr;
  /// Takes up to kLimbColumns values. Null if nothing has an `add_outlier`, and for fp32.
  void (*to_limbs)(const void* x, int count, LimbChunk& out) = nullptr;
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
