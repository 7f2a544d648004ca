// The entry point of each kernel family. Their contracts are those of Backend.
#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

void encode(const Encode& job, const Queue& queue);
int64_t quantize_scratch_bytes(const Quantize& job);
void quantize(const Quantize& job, std::byte* scratch, const Queue& queue);
void dequantize(const Dequantize& job, const Queue& queue);
/// `dequantize` for GGUF's formats.
void dequantize_blocks(const Dequantize& job, const Queue& queue);

/// Fills with zeros any columns that `to` has beyond those of `from`.
void copy(const View& from, const MutableView& to, const Queue& queue);
void sum_rows(const View& codes, int32_t* sums, const Queue& queue);
void propagate_nans(const View& x, const MutableView& out, const Queue& queue);
void pack_fragments(const Reorder& job, const Queue& queue);
void unpack_fragments(const Reorder& job, const Queue& queue);
void pack_planes(const Reorder& job, const Queue& queue);
void unpack_planes(const Reorder& job, const Queue& queue);
Span survey(const Survey& job, const Queue& queue);
void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums, const Queue& queue);

// Each is named for its Source, which weights/stage.h explains.
extern const MatmulKernel kHopperPrefillDirect;
extern const MatmulKernel kHopperPrefillQuads;
extern const MatmulKernel kHopperPrefillBytes;
extern const MatmulKernel kHopperPrefillPairs;
extern const MatmulKernel kHopperPrefillPlanes;
extern const MatmulKernel kHopperPrefillScaledRows;
extern const MatmulKernel kHopperDecodeDirect;
extern const MatmulKernel kHopperDecodeQuads;
extern const MatmulKernel kHopperDecodeBytes;
extern const MatmulKernel kHopperDecodePairs;
extern const MatmulKernel kHopperDecodePlanes;
extern const MatmulKernel kHopperDecodeScaledRows;
extern const MatmulKernel kMmaDirect;
extern const MatmulKernel kMmaBytes;
extern const MatmulKernel kMmaPairs;
extern const MatmulKernel kMmaPlanes;
extern const MatmulKernel kMmaScaledRows;

extern const MatmulKernel kBlockRowsMatmul;
extern const MatmulKernel kGenericMatmul;

}  // namespace tightbit::cuda
