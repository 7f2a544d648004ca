// The entry point of each kernel family. Their contracts are those of Backend.
#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

void encode(const Encode& job, const Queue& queue);
int64_t quantize_scratch_bytes(const Quantize& job);
void quantize(const Quantize& job, std::byte* scratch, const Queue& queue);
void dequantize(const Dequantize& job, const Queue& queue);

/// Fills with zeros any columns that `to` has beyond those of `from`.
void copy(const View& from, const MutableView& to, const Queue& queue);
void sum_rows(const View& codes, int32_t* sums, const Queue& queue);
void pack_fragments(const Reorder& job, const Queue& queue);
void unpack_fragments(const Reorder& job, const Queue& queue);
Span survey(const Survey& job, const Queue& queue);
void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums, const Queue& queue);

// "8bit" kernels multiply codes by codes. "16bit" ones decode the weight in registers.
extern const MatmulKernel kHopperDecode8Bit;
extern const MatmulKernel kHopperDecode16Bit;
extern const MatmulKernel kHopperPrefill8Bit;
extern const MatmulKernel kHopperPrefill16Bit;
extern const MatmulKernel kMma8Bit;
extern const MatmulKernel kMma16Bit;
extern const MatmulKernel kGenericMatmul;

}  // namespace tightbit::cuda
