// The fallback for any pair of operands, such as INT8 sums that are too long for int32, on the CUDA
// cores. A CTA computes a 64 x 64 tile. For each 32 columns of K, all its threads expand both
// operands to fp32 in shared memory, element by element through the reference's code, and each
// thread then does a 4 x 4 outer product.
#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
/// Each thread accumulates kEach x kEach outputs, kSide apart.
constexpr int kEach = 4;
constexpr int kTile = kSide * kEach;
constexpr int kTileK = 32;

/// [row][column], with an odd pitch against bank conflicts.
using Expanded = float[kTile][kTileK + 1];

template <bool Gguf>
TB_DEVICE void expand(const Matmul& product, const Operand& operand, int64_t rows,
                      const Position& first, Expanded& tile) {
  const int column = threadIdx.x % kTileK;
#pragma unroll 1
  for (int row = threadIdx.x / kTileK; row < kTile; row += kThreads / kTileK) {
    const bool inside = first.row + row < rows && first.column + column < product.k;
    const Position at{0, first.row + row, first.column + column};
    tile[row][column] = !inside ? 0.0F
                        : Gguf  ? reference::block_value(product, at.row, at.column)
                                : reference::summand(product, operand, at.row, at.column);
  }
}

template <class Acc, bool Gguf = false>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_tiles(const __grid_constant__ Matmul product) {
  __shared__ Expanded x;
  __shared__ Expanded w;
  const int64_t token_tiles = ceil_div(product.m, kTile);
  const int64_t first_token = blockIdx.x % token_tiles * kTile;
  const int64_t first_channel = blockIdx.x / token_tiles * kTile;
  const int token = threadIdx.x / kSide;
  const int channel = threadIdx.x % kSide;
  ptx::wait_and_launch_dependents();

  Acc acc[kEach * kEach] = {};
  for (int64_t k = 0; k < product.k; k += kTileK) {
    expand<false>(product, product.x, product.m, {0, first_token, k}, x);
    expand<Gguf>(product, product.w, product.n, {0, first_channel, k}, w);
    __syncthreads();
#pragma unroll 4
    for (int column = 0; column < kTileK; ++column) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        acc[i] = fma(Acc{x[token + i / kEach * kSide][column]},
                     Acc{w[channel + i % kEach * kSide][column]}, acc[i]);
      }
    }
    __syncthreads();
  }

#pragma unroll 1
  for (int i = 0; i < kEach * kEach; ++i) {
    const int64_t row = first_token + token + i / kEach * kSide;
    const int64_t column = first_channel + channel + i % kEach * kSide;
    if (row < product.m && column < product.n)
      reference::finish_element(product, row, column, acc[0]);
    // Moving the accumulators down, where indexing them by `i` would take them out of registers.
#pragma unroll
    for (int j = 1; j < kEach * kEach; ++j) acc[j - 1] = acc[j];
  }
}

void launch_generic(const Matmul& product, const MatmulConfig& /*config*/, std::byte* /*scratch*/,
                    const Queue& queue) {
  const Grid grid{ceil_div(product.m, kTile) * ceil_div(product.n, kTile), kThreads};
  if (product.has_integer_sums()) return launch<multiply_tiles<double>>(grid, product, queue);
  if (product.w.is_gguf()) return launch<multiply_tiles<float, true>>(grid, product, queue);
  launch<multiply_tiles<float>>(grid, product, queue);
}

}  // namespace

constinit const MatmulKernel kGenericMatmul{
    .name = "cuda_generic",
    .purpose = "no tuned kernel takes this pair of operands, so tiles are expanded to fp32",
    .is_generic = true,
    .accepts = [](const Matmul&, const Target&) { return true; },
    .choose = [](const Matmul&, const Target&) { return MatmulConfig{kTile, kTile}; },
    .launch = launch_generic,
};

}  // namespace tightbit::cuda
