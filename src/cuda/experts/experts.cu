// The steps of `moe` around its products, each as one launch.
#include <array>

#include "cuda/experts/experts.h"
#include "cuda/kernels.h"
#include "cuda/matmul/common/fragments.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 256;

/// A CTA places the pairs of one expert, and the last CTA those of none. It counts the pairs of the
/// experts before its own, and then numbers its own in order, so the sort is stable.
__global__ void __launch_bounds__(kThreads) sort_pairs(const __grid_constant__ Route job) {
  __shared__ int of_warp[kThreads / kWarpSize];
  const auto expert = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const int pairs = job.pairs();
  ptx::wait_and_launch_dependents();
  int next_row = 0;
  for (int first = 0; first < pairs; first += kThreads)
    next_row +=
        __syncthreads_count(first + thread < pairs && job.expert_of(first + thread) < expert);

  for (int first = 0; first < pairs; first += kThreads) {
    const int pair = first + thread;
    const bool is_own = pair < pairs && job.expert_of(pair) == expert;
    const uint32_t lanes = __ballot_sync(kAllLanes, is_own);
    if (lane_index() == 0) of_warp[thread / kWarpSize] = __popc(lanes);
    __syncthreads();
    if (is_own) {
      int row = next_row + __popc(lanes & ((1U << lane_index()) - 1));
      for (int warp = 0; warp < thread / kWarpSize; ++warp) row += of_warp[warp];
      job.pair_of_row[row] = pair;
      job.row_of_pair[pair] = expert < job.experts ? row : -1;
    }
    next_row += __syncthreads_count(is_own);
  }
  if (thread == 0 && expert < job.experts) job.ends[expert] = next_row;
}

/// A CTA takes kThreads columns of one row at a time.
template <class Job>
__global__ void __launch_bounds__(kThreads) write_elements(const __grid_constant__ Job job) {
  const Shape& shape = job.out.shape;
  const int64_t segments = ceil_div(shape.columns, kThreads);
  ptx::wait_and_launch_dependents();
  for (int64_t index = blockIdx.x; index < shape.rows * segments; index += gridDim.x) {
    const int64_t column = index % segments * kThreads + threadIdx.x;
    if (column < shape.columns) job.write(index / segments, column);
  }
}

template <class Job>
void launch_elements(const Job& job, const Queue& queue) {
  const Shape& shape = job.out.shape;
  const int64_t blocks = min_of(shape.rows * ceil_div(shape.columns, kThreads), kMaxBlocks);
  launch<write_elements<Job>>({blocks, kThreads}, job, queue);
}

class CudaExpertOps final : public ExpertOps {
 public:
  void route(const Route& job, const Queue& queue) const override {
    launch<sort_pairs>({job.experts + 1, kThreads}, job, queue);
  }
  void gather(const Gather& job, const Queue& queue) const override { launch_elements(job, queue); }
  void activate(const Activate& job, const Queue& queue) const override {
    launch_elements(job, queue);
  }
  void combine(const Combine& job, const Queue& queue) const override {
    launch_elements(job, queue);
  }

  [[nodiscard]] std::span<const MatmulKernel* const> grouped_kernels() const override {
    static constexpr std::array kKernels{&kGroupedGemv};
    return kKernels;
  }
};

}  // namespace

const ExpertOps& expert_ops() {
  static const CudaExpertOps instance;
  return instance;
}

}  // namespace tightbit::cuda
