#include "bench/read_floor.h"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

struct Params {
  const uint8_t* bytes;
  int64_t count;
  uint32_t* checksums;
};

__global__ void __launch_bounds__(kThreads, 8) read_bytes(const __grid_constant__ Params p) {
  const auto* vectors = reinterpret_cast<const uint4*>(p.bytes);
  const int64_t vector_count = p.count / int64_t{sizeof(uint4)};
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  uint32_t sum = 0;
  for (int64_t first = thread; first < vector_count; first += kLoadsInFlight * threads) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * threads < vector_count) loaded[i] = __ldcs(vectors + first + i * threads);
    }
#pragma unroll
    for (const uint4& words : loaded) sum ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  const int64_t tail = vector_count * int64_t{sizeof(uint4)} + thread;
  if (tail < p.count) sum ^= uint32_t{p.bytes[tail]} << (tail % 4 * 8);

  __shared__ uint32_t of_warp[kThreads / kWarpSize];
  sum = __reduce_xor_sync(kAllLanes, sum);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) sum ^= of_warp[warp];
  p.checksums[blockIdx.x] = sum;
}

}  // namespace

void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums, const Queue& queue) {
  launch<read_bytes>({.blocks = std::ssize(checksums), .threads = kThreads, .uses_pdl = false},
                     Params{bytes.data(), std::ssize(bytes), checksums.data()}, queue);
}

}  // namespace tightbit::cuda
