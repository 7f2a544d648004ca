// Fused activation quantization: where x is one token, each CTA quantizes it for itself, which
// saves a launch. The codes and scales are those that `quantize` gives.
#pragma once

#include "cuda/convert/codec.cuh"
#include "cuda/matmul/sm80/params.cuh"

namespace tightbit::cuda::mma {

/// For the whole CTA. Leaves the codes in a row, and the token's factor. The warps' maxima meet in
/// the factors from the 32nd on.
template <class F, class Float>
TB_DEVICE void quantize_token(const Params& p, uint8_t* row, float* factors) {
  constexpr int kAtOnce = 4;
  const auto chunks = static_cast<int>(p.product.k / kChunk);
  const int padded = round_up(chunks, kRowBytes / kChunk);
  // Calls `body(first, floats)` for this thread's chunks, with zeros beyond the end.
  const auto for_each = [&](const auto& body) {
    const auto* x = reinterpret_cast<const FloatChunk<Float>*>(p.product.x.data);
#pragma unroll 1
    for (int first = threadIdx.x; first < padded; first += kAtOnce * blockDim.x) {
      FloatChunk<Float> floats[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * blockDim.x < chunks) floats[i] = x[first + i * blockDim.x];
      }
      body(first, floats);
    }
  };
  uint32_t bits = 0;
  for_each([&](int /*first*/, const auto& floats) {
    bits = max(bits, magnitude_bits(largest_magnitude<Float>(floats)));
  });
  const float largest =
      largest_in_block(float_of(bits), reinterpret_cast<uint32_t*>(factors) + kWarpSize);
  const float scale = choose_scaling<F>({0.0F, largest}, {}).scale;
  if (threadIdx.x == 0) factors[0] = scale;
  for_each([&](int first, const auto& floats) {
    p.encoder.encode<Float>(
        FormatList<F>{}, floats, {scale}, largest, [&](int i, const CodeChunk& codes) {
          const int chunk = first + i * blockDim.x;
          // Under some scales, the zeros beyond K encode as NaN.
          if (chunk < padded)
            reinterpret_cast<CodeChunk*>(row)[chunk] = chunk < chunks ? codes : CodeChunk{};
        });
  });
  __syncthreads();
}

}  // namespace tightbit::cuda::mma
