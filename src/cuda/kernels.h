// The entry point of each kernel family. Their contracts are those of Backend.
#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

void encode(const Encode& job, const Queue& queue);
int64_t quantize_scratch_bytes(const Quantize& job);
void quantize(const Quantize& job, std::byte* scratch, const Queue& queue);
void dequantize(const Dequantize& job, const Queue& queue);
/// `dequantize` for GGUF's formats.
void dequantize_gguf(const Dequantize& job, const Queue& queue);

/// Fills with zeros any columns that `to` has beyond those of `from`.
void copy(const View& from, const MutableView& to, const Queue& queue);
/// Unlike a memset, it leaves PDL unbroken.
void clear_counters(std::span<uint32_t> counters, const Queue& queue);
void sum_rows(const View& codes, int32_t* sums, const Queue& queue);
void propagate_nans(const View& x, const MutableView& out, const Queue& queue);
void pack_fragments(const Reorder& job, const Queue& queue);
void unpack_fragments(const Reorder& job, const Queue& queue);
void pack_gguf(const Reorder& job, const Queue& queue);
void unpack_gguf(const Reorder& job, const Queue& queue);
SafeType analyze_range(const RangeAnalysis& job, const Queue& queue);

// Each is named for its Scheme: see matmul/weights/stage.h.
extern const MatmulKernel kHopperPrefillW8A8;
extern const MatmulKernel kHopperPrefillW4A8;
extern const MatmulKernel kHopperPrefillW4A4;
extern const MatmulKernel kHopperPrefillW8A16;
extern const MatmulKernel kHopperPrefillW4A16;
extern const MatmulKernel kHopperPrefillGguf;
extern const MatmulKernel kHopperPrefillWNA16;
extern const MatmulKernel kHopperDecodeW8A8;
extern const MatmulKernel kHopperDecodeW4A8;
extern const MatmulKernel kHopperDecodeW4A4;
extern const MatmulKernel kHopperDecodeW8A16;
extern const MatmulKernel kHopperDecodeW4A16;
extern const MatmulKernel kHopperDecodeGguf;
extern const MatmulKernel kHopperDecodeWNA16;
extern const MatmulKernel kMmaW8A8;
extern const MatmulKernel kMmaFp8;
extern const MatmulKernel kMmaW8A16;
extern const MatmulKernel kMmaW4A16;
extern const MatmulKernel kMmaGguf;
extern const MatmulKernel kMmaWNA16;

// For a product with groups.
extern const MatmulKernel kHopperGroupedW8A8;
extern const MatmulKernel kHopperGroupedW4A8;
extern const MatmulKernel kHopperGroupedW8A16;
extern const MatmulKernel kHopperGroupedW4A16;
extern const MatmulKernel kHopperGroupedGguf;
extern const MatmulKernel kHopperGroupedDecodeW8A8;
extern const MatmulKernel kHopperGroupedDecodeW4A8;
extern const MatmulKernel kHopperGroupedDecodeW8A16;
extern const MatmulKernel kHopperGroupedDecodeW4A16;
extern const MatmulKernel kHopperGroupedDecodeGguf;
extern const MatmulKernel kMmaGroupedW8A8;
extern const MatmulKernel kMmaGroupedFp8;
extern const MatmulKernel kMmaGroupedW8A16;
extern const MatmulKernel kMmaGroupedW4A16;
extern const MatmulKernel kMmaGroupedGguf;
extern const MatmulKernel kMmaGroupedWNA16;

extern const MatmulKernel kHopperPrefillOutliers;
extern const MatmulKernel kHopperDecodeOutliers;
extern const MatmulKernel kMmaOutliers;
extern const MatmulKernel kMmaBlockScaled;
extern const MatmulKernel kGgufRowsMatmul;
extern const MatmulKernel kHopperExpanded;
extern const MatmulKernel kGemvMatmul;
extern const MatmulKernel kGroupedGemv;
extern const MatmulKernel kGenericMatmul;
/// Some of the above, for activations in limbs.
std::span<const MatmulKernel> float32_kernels();
std::span<const MatmulKernel> grouped_float32_kernels();

/// kGemvMatmul, for those tiles of 16 channels whose byte in `wanted` is set. Null stands for all.
void launch_gemv(const Matmul& product, const uint8_t* wanted, const Queue& queue);

}  // namespace tightbit::cuda
