// The sum of each row of INT8 codes, which takes zero points out of an integer product.
#include "cuda/convert/walk.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

constexpr int kRowsPerBlock = 4;

struct Params {
  View codes;
  int32_t* sums;
};

/// One warp to a row.
__global__ void __launch_bounds__(kRowsPerBlock* kWarpSize)
    sum_by_warps(const __grid_constant__ Params p) {
  constexpr int kOnes = 0x01010101;
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y;
  ptx::wait_and_launch_dependents();
  if (row >= p.codes.shape.rows) return;
  int32_t sum = 0;
#pragma unroll 4
  for (Position at{0, row, threadIdx.x * kChunk}; at.column < p.codes.shape.columns;
       at.column += kWarpSize * kChunk) {
    const auto chunk = Chunk<uint8_t>::load(p.codes, at);
    for (const uint32_t word : chunk.words) sum = __dp4a(static_cast<int>(word), kOnes, sum);
  }
  sum = __reduce_add_sync(kAllLanes, sum);
  if (threadIdx.x == 0) p.sums[row] = sum;
}

}  // namespace

void sum_rows(const View& codes, int32_t* sums, const Queue& queue) {
  launch<sum_by_warps>({ceil_div(codes.shape.rows, kRowsPerBlock), dim3(kWarpSize, kRowsPerBlock)},
                       Params{codes, sums}, queue);
}

}  // namespace tightbit::cuda
