// The steps of `moe` around its products, each as one launch.
#include <vector>

#include "cuda/experts/experts.h"
#include "cuda/kernels.h"
#include "cuda/matmul/common/fragments.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSortingWarps = 32;

/// A CTA places the pairs of one expert, and the last CTA those of none. Each warp has a run of the
/// pairs. It counts those of earlier experts and its own, and then numbers its own in order, so the
/// sort is stable.
__global__ void __launch_bounds__(kSortingWarps* kWarpSize, 1)
    sort_pairs(const __grid_constant__ Route job) {
  __shared__ int earlier_of_warp[kSortingWarps];
  __shared__ int own_of_warp[kSortingWarps];
  const Routing& routing = job.routing;
  const auto expert = static_cast<int>(blockIdx.x);
  const auto warps = static_cast<int>(blockDim.x) / kWarpSize;
  const auto warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int lane = lane_index();
  const int run = ceil_div(routing.pairs, warps);
  const int begin = min(warp * run, routing.pairs);
  const int end = min(begin + run, routing.pairs);
  ptx::wait_and_launch_dependents();

  int earlier = 0;
  int own = 0;
#pragma unroll 4
  for (int pair = begin + lane; pair < end; pair += kWarpSize) {
    const int chosen = routing.expert_of(pair);
    earlier += int{chosen < expert};
    own += int{chosen == expert};
  }
  earlier = __reduce_add_sync(kAllLanes, earlier);
  own = __reduce_add_sync(kAllLanes, own);
  if (lane == 0) {
    earlier_of_warp[warp] = earlier;
    own_of_warp[warp] = own;
  }
  __syncthreads();
  int next_row = __reduce_add_sync(kAllLanes, (lane < warps ? earlier_of_warp[lane] : 0) +
                                                  (lane < warp ? own_of_warp[lane] : 0));
  const int end_row = next_row + own;
  if (warp == warps - 1 && lane == 0 && expert < routing.experts) job.ends[expert] = end_row;

  for (int first = begin; first < end && next_row < end_row; first += kWarpSize) {
    const int pair = first + lane;
    const bool is_own = pair < end && routing.expert_of(pair) == expert;
    const uint32_t lanes = __ballot_sync(kAllLanes, is_own);
    if (is_own) {
      const int row = next_row + __popc(lanes & ((1U << lane) - 1));
      job.pair_of_row[row] = pair;
      job.row_of_pair[pair] = expert < routing.experts ? row : -1;
    }
    next_row += __popc(lanes);
  }
}

/// Gather, for aligned rows that stay as they are. A CTA takes one.
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ Gather job) {
  const int64_t size = job.x.dtype == DType::float32 ? 4 : 2;
  const int64_t row = blockIdx.x;
  ptx::wait_and_launch_dependents();
  const int64_t token = job.pair_of_row[row] / job.weights.slots();
  const auto* from = reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(job.x.data) +
                                                    token * job.x.strides.row * size);
  auto* to = reinterpret_cast<uint4*>(static_cast<uint8_t*>(job.out.data) +
                                      row * job.out.strides.row * size);
  const int64_t pieces = job.out.shape.columns * size / int64_t{sizeof(uint4)};
#pragma unroll 4
  for (int64_t piece = threadIdx.x; piece < pieces; piece += kThreads) to[piece] = from[piece];
}

/// Combine, for rows of whole float4s. A thread takes one, and has several slots' loads in flight.
__global__ void __launch_bounds__(kThreads) add_rows(const __grid_constant__ Combine job) {
  constexpr int kAtOnce = 8;
  const int64_t quads = job.out.shape.columns / 4;
  const auto segments = static_cast<uint32_t>(ceil_div(quads, kThreads));
  const auto token = static_cast<int>(blockIdx.x / segments);
  const int64_t quad = int64_t{blockIdx.x % segments} * kThreads + threadIdx.x;
  const int slots = job.weights.slots();
  ptx::wait_and_launch_dependents();
  if (quad >= quads) return;
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < slots; first += kAtOnce) {
    int rows[kAtOnce];
    float weights[kAtOnce];
    float4 values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = min(first + i, slots - 1);
      rows[i] = job.row_of(token * slots + slot);
      weights[i] = job.weights.at(token, slot);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= slots) rows[i] = -1;
      if (rows[i] >= 0)
        values[i] = reinterpret_cast<const float4*>(job.rows)[rows[i] * quads + quad];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (rows[i] < 0) continue;
      sum = {sum.x + values[i].x * weights[i], sum.y + values[i].y * weights[i],
             sum.z + values[i].z * weights[i], sum.w + values[i].w * weights[i]};
    }
  }
  store_element(job.out, token, 4 * quad, sum.x);
  store_element(job.out, token, 4 * quad + 1, sum.y);
  store_element(job.out, token, 4 * quad + 2, sum.z);
  store_element(job.out, token, 4 * quad + 3, sum.w);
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

/// A product gets the first that it can use.
std::vector<const MatmulKernel*> list_kernels() {
  std::vector kernels{
      &kHopperGroupedW8A8,  &kMmaGroupedW8A8,   //
      &kHopperGroupedW4A8,                      //
      &kHopperGroupedW8A16, &kMmaGroupedW8A16,  //
      &kHopperGroupedW4A16, &kMmaGroupedW4A16,  //
      &kHopperGroupedGguf,  &kMmaGroupedGguf,   //
      &kMmaGroupedWNA16,
  };
  for (const MatmulKernel& kernel : grouped_float32_kernels()) kernels.push_back(&kernel);
  kernels.push_back(&kGroupedGemv);
  return kernels;
}

class CudaExpertOps final : public ExpertOps {
 public:
  void route(const Route& job, const Queue& queue) const override {
    const int warps = clamped(ceil_div(job.routing.pairs, 2 * kWarpSize), 1, kSortingWarps);
    launch<sort_pairs>({job.routing.experts + 1, dim3(warps * kWarpSize)}, job, queue);
  }
  void gather(const Gather& job, const Queue& queue) const override {
    const int64_t row_bytes = job.x.shape.columns * size_of(job.x.dtype);
    if (job.weights.apply || row_bytes % sizeof(uint4) != 0 ||
        !has_aligned_rows(job.x, sizeof(uint4)))
      return launch_elements(job, queue);
    launch<copy_rows>({job.out.shape.rows, kThreads}, job, queue);
  }
  void activate(const Activate& job, const Queue& queue) const override {
    launch_elements(job, queue);
  }
  void combine(const Combine& job, const Queue& queue) const override {
    const Shape& shape = job.out.shape;
    const int64_t blocks = shape.rows * ceil_div(shape.columns / 4, kThreads);
    if (shape.columns % 4 != 0 || blocks > kMaxBlocks) return launch_elements(job, queue);
    launch<add_rows>({blocks, kThreads}, job, queue);
  }

  [[nodiscard]] std::span<const MatmulKernel* const> grouped_kernels() const override {
    static const std::vector kernels = list_kernels();
    return kernels;
  }
};

}  // namespace

const ExpertOps& expert_ops() {
  static const CudaExpertOps instance;
  return instance;
}

}  // namespace tightbit::cuda
