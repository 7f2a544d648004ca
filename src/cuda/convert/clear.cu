#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

__global__ void clear_words(const std::span<uint32_t> counters) {
  ptx::launch_dependents_and_wait();
  for (std::size_t i = threadIdx.x; i < counters.size(); i += kWarpSize) counters[i] = 0;
}

}  // namespace

void clear_counters(std::span<uint32_t> counters, const Queue& queue) {
  launch<clear_words>({.threads = kWarpSize}, counters, queue);
}

}  // namespace tightbit::cuda
