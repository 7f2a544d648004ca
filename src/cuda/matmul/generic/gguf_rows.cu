// A GEMV of up to 4 tokens by GGUF blocks that are not packed, on the CUDA cores and in fp32. Such
// blocks have no alignment that TMA could use, and for so few tokens packing them would not pay.
//
// A warp has one channel. Its lanes stride along the row 8 values at a time, and
// then reduce their accumulators by shuffles, in a fixed order.
#include "cuda/convert/floats.cuh"
#include "cuda/convert/gguf_chunks.cuh"
#include "cuda/kernels.h"
#include "cuda/ptx/memory.cuh"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kChannels = 4;
constexpr int kTokens = 4;
constexpr int kChunksInFlight = 2;

/// The kernel reads the weight at any alignment, but the activations in whole chunks.
TB_DEVICE void load_activations(const Operand& x, int64_t token, int64_t column,
                                float (&values)[kChunk]) {
  visit_float(x.dtype, [&]<class Float>(Float) {
    const auto* row = reinterpret_cast<const FloatChunk<Float>*>(x.data + token * x.stride);
    widen<Float>(row[static_cast<uint64_t>(column) / kChunk], values);
  });
}

template <class F, bool Aligned>
TB_DEVICE void accumulate_row(const Matmul& product, int64_t channel, int tokens,
                              float (&acc)[kTokens]) {
  constexpr int kStep = kWarpSize * kChunk;
  const uint8_t* row = product.w.data + channel * product.w.stride;
#pragma unroll 1
  for (int64_t first = threadIdx.x * kChunk; first < product.k; first += kChunksInFlight * kStep) {
    GgufChunk<F, Aligned> chunks[kChunksInFlight];
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      const int64_t column = first + i * kStep;
      chunks[i] = GgufChunk<F, Aligned>(row, 1, column < product.k ? column : first);
    }
#pragma unroll 1
    for (int i = 0; i < kChunksInFlight && first + i * kStep < product.k; ++i) {
      float weights[kChunk];
      chunks[0].decode(weights);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token >= tokens) break;
        float values[kChunk];
        load_activations(product.x, token, first + i * kStep, values);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) acc[token] = fmaf(values[j], weights[j], acc[token]);
      }
#pragma unroll
      for (int j = 1; j < kChunksInFlight; ++j) chunks[j - 1] = chunks[j];
    }
  }
}

__global__ void __launch_bounds__(kChannels* kWarpSize)
    multiply_rows(const __grid_constant__ Matmul product) {
  const int64_t channel = int64_t{blockIdx.x} * kChannels + threadIdx.y;
  const auto tokens = static_cast<int>(product.m);
  if (channel < product.n) {
    constexpr int kLineBytes = 128;
    const int64_t bytes = min_of<int64_t>(product.w.row_bytes(product.k), kWarpSize * kLineBytes);
    if (threadIdx.x * kLineBytes < bytes)
      ptx::prefetch_to_l2(product.w.data + channel * product.w.stride + threadIdx.x * kLineBytes);
  }
  ptx::wait_and_launch_dependents();
  if (channel >= product.n) return;

  float acc[kTokens] = {};
  visit_gguf(product.w.format, [&]<class F>(F) {
    if (is_aligned(product.w.data + channel * product.w.stride, kBlockAlignment<F>))
      return accumulate_row<F, true>(product, channel, tokens, acc);
    accumulate_row<F, false>(product, channel, tokens, acc);
  });
  float own = 0.0F;
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      acc[token] += __shfl_xor_sync(kAllLanes, acc[token], distance);
    if (token == threadIdx.x) own = acc[token];
  }
  if (threadIdx.x < tokens) reference::finish_element(product, threadIdx.x, channel, own);
}

}  // namespace

constinit const MatmulKernel kGgufRowsMatmul{
    .name = "cuda_gguf_rows",
    .purpose = "few tokens, so the weight is read once where it lies, and decoded to fp32",
    .row_alignment = sizeof(uint4),
    .takes_any_weight_rows = true,
    .widen_activations_to = DType::bfloat16,
    .folds_activation_scales = true,
    .accepts =
        [](const Matmul& product, const Target&) {
          return product.w.is_gguf() && !product.weight_is_packed && product.m <= kTokens;
        },
    .suits = [](const Matmul&, const Target& target) { return !target.batch_invariant; },
    .choose = [](const Matmul&, const Target&) { return MatmulConfig{kTokens, kChannels}; },
    .launch =
        [](const Matmul& product, const MatmulConfig&, std::byte*, const Queue& queue) {
          const int64_t blocks = ceil_div(product.n, kChannels);
          launch<multiply_rows>({blocks, dim3(kWarpSize, kChannels)}, product, queue);
        },
};

}  // namespace tightbit::cuda
