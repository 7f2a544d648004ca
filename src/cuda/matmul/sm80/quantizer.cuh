// Fused activation quantization: where x is small, each CTA quantizes all of x for itself, which
// saves a launch. The codes and scales are those that `quantize` gives.
#pragma once

#include "cuda/convert/codec.cuh"
#include "cuda/matmul/sm80/params.cuh"

namespace tightbit::cuda::mma {

/// For the whole CTA. Leaves the codes as one box for each K tile, and each token's factor. The
/// warps' maxima meet in the factors from the 32nd on.
template <class F, class Float>
TB_DEVICE void quantize_tokens(const Params& p, uint8_t* boxes, float* factors) {
  constexpr int kAtOnce = 4;
  constexpr int kRowChunks = kRowBytes / kChunk;
  const auto chunks = static_cast<int>(p.product.k / kChunk);
  const int padded = round_up(chunks, kRowChunks);
  // Calls `body(first, floats)` for this thread's chunks of a token, with zeros beyond its end.
  const auto for_each = [&](int token, const auto& body) {
    const auto* row =
        reinterpret_cast<const FloatChunk<Float>*>(p.product.x.data + token * p.product.x.stride);
#pragma unroll 1
    for (int first = threadIdx.x; first < padded; first += kAtOnce * blockDim.x) {
      FloatChunk<Float> floats[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * blockDim.x < chunks) floats[i] = row[first + i * blockDim.x];
      }
      body(first, floats);
    }
  };
#pragma unroll 1
  for (int token = 0; token < p.product.m; ++token) {
    uint32_t bits = 0;
    for_each(token, [&](int /*first*/, const auto& floats) {
      bits = max(bits, magnitude_bits(largest_magnitude<Float>(floats)));
    });
    bits = __reduce_max_sync(kAllLanes, bits);
    auto* of_warp = reinterpret_cast<uint32_t*>(factors) + kWarpSize + token * kMaxWarps;
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = bits;
    __syncthreads();
    const float largest = float_of(__reduce_max_sync(
        kAllLanes, lane_index() * kWarpSize < blockDim.x ? of_warp[lane_index()] : 0));
    const float scale = choose_scaling<F>({0.0F, largest}, {}).scale;
    if (threadIdx.x == 0) factors[token] = scale;
    for_each(token, [&](int first, const auto& floats) {
      p.encoder.encode<Float>(
          FormatList<F>{}, floats, {scale}, largest, [&](int i, const CodeChunk& codes) {
            const int chunk = first + i * blockDim.x;
            if (chunk >= padded) return;
            const int byte = chunk % kRowChunks * kChunk;
            uint8_t* to = boxes + chunk / kRowChunks * p.layout.box_bytes +
                          swizzled(token, byte / kPieceBytes) + byte % kPieceBytes;
            // Under some scales, the zeros beyond K encode as NaN.
            *reinterpret_cast<CodeChunk*>(to) = chunk < chunks ? codes : CodeChunk{};
          });
    });
  }
  __syncthreads();
}

}  // namespace tightbit::cuda::mma
