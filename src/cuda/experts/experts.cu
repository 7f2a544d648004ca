// The steps of `moe` around its products, each as one launch.
#include <vector>

#include "cuda/convert/floats.cuh"
#include "cuda/experts/experts.h"
#include "cuda/fused/rows.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kAddingThreads = 128;
constexpr int kSortingWarps = 32;

/// A warp takes a token, and each lane holds up to `Count` of its logits.
template <class Float, int Count>
__global__ void __launch_bounds__(kWarpSize) choose_top_k(const __grid_constant__ TopkSoftmax job) {
  using Rank = TopkSoftmax::Rank;
  const int lane = lane_index();
  const auto slots = static_cast<int>(job.ids.shape.columns);
  const auto experts = static_cast<int>(job.logits.shape.columns);
  ptx::launch_dependents_and_wait();
  for (int64_t token = blockIdx.x; token < job.logits.shape.rows; token += gridDim.x) {
    Rank ranks[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int index = i * kWarpSize + lane;
      const float logit = Float::widen(
          *element<typename Float::Storage>(job.logits, {0, token, min(index, experts - 1)}));
      ranks[i] = index < experts ? TopkSoftmax::rank_of(logit, index) : 0;
    }
    Rank own = 0;
    Rank winner = ~Rank{0};
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) {
      Rank offered = 0;
#pragma unroll
      for (const Rank rank : ranks) offered = rank < winner ? max_of(offered, rank) : offered;
      const auto key = static_cast<uint32_t>(offered >> 32);
      const uint32_t highest = __reduce_max_sync(kAllLanes, key);
      winner = Rank{highest} << 32 |
               __reduce_max_sync(kAllLanes, key == highest ? uint32_t(offered) : 0U);
      if (lane == slot) own = winner;
    }
    const float largest = __shfl_sync(kAllLanes, TopkSoftmax::value_of(own), 0);
    const auto share = [&](Rank rank) {
      return rank == 0 ? 0.0F : expf(TopkSoftmax::value_of(rank) - largest);
    };
    float sum = job.renormalize ? share(own) : 0.0F;
    if (!job.renormalize) {
#pragma unroll
      for (const Rank rank : ranks) sum += share(rank);
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (lane < slots) job.write(token, lane, own, share(own) / sum);
  }
}

struct SortParams {
  Route job;
  FastDivisor slots;
};

/// Calls `body(pair, expert)` for a lane's pairs, with several loads in flight. All lanes go on
/// together, and beyond the end the expert is above any other.
template <class Body>
TB_DEVICE void for_each_pair(const SortParams& p, int begin, int end, const Body& body) {
  constexpr int kAtOnce = 8;
  const Routing& routing = p.job.routing;
#pragma unroll 1
  for (int first = begin; first < end; first += kAtOnce * kWarpSize) {
    const auto pair_at = [&](int i) { return first + i * kWarpSize + lane_index(); };
    int64_t ids[kAtOnce];
    const auto load = [&](const auto* from) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pair = min(pair_at(i), end - 1);
        const int token = p.slots.divide(pair);
        ids[i] = from[token * routing.token_stride +
                      (pair - token * routing.slots) * routing.ids.stride];
      }
    };
    routing.ids.dtype == DType::int64 ? load(static_cast<const int64_t*>(routing.ids.data))
                                      : load(static_cast<const int32_t*>(routing.ids.data));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWarpSize >= end) break;
      body(pair_at(i), pair_at(i) < end ? routing.expert_named(ids[i]) : routing.experts + 1);
    }
  }
}

/// A CTA places the pairs of one expert, and the last CTA those of none. Each warp has a run of the
/// pairs. It counts those of earlier experts and its own, and then numbers its own in order, so the
/// sort is stable.
__global__ void __launch_bounds__(kSortingWarps* kWarpSize, 1)
    sort_pairs(const __grid_constant__ SortParams p) {
  __shared__ int earlier_of_warp[kSortingWarps];
  __shared__ int own_of_warp[kSortingWarps];
  const Route& job = p.job;
  const Routing& routing = job.routing;
  const auto expert = static_cast<int>(blockIdx.x);
  const auto warps = static_cast<int>(blockDim.x) / kWarpSize;
  const auto warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int lane = lane_index();
  const int run = ceil_div(routing.pairs, warps);
  const int begin = min(warp * run, routing.pairs);
  const int end = min(begin + run, routing.pairs);
  ptx::wait_and_launch_dependents();
  if (expert == 0 && threadIdx.x < Route::kProducts) job.tile_counters[threadIdx.x] = 0;

  int earlier = 0;
  int own = 0;
  for_each_pair(p, begin, end, [&](int /*pair*/, int chosen) {
    earlier += int{chosen < expert};
    own += int{chosen == expert};
  });
  earlier = __reduce_add_sync(kAllLanes, earlier);
  own = __reduce_add_sync(kAllLanes, own);
  if (lane == 0) {
    earlier_of_warp[warp] = earlier;
    own_of_warp[warp] = own;
  }
  __syncthreads();
  int next_row = __reduce_add_sync(kAllLanes, (lane < warps ? earlier_of_warp[lane] : 0) +
                                                  (lane < warp ? own_of_warp[lane] : 0));
  if (warp == warps - 1 && lane == 0 && expert < routing.experts) job.ends[expert] = next_row + own;
  if (own == 0) return;

  for_each_pair(p, begin, end, [&](int pair, int chosen) {
    const uint32_t lanes = __ballot_sync(kAllLanes, chosen == expert);
    if (chosen == expert) {
      const int row = next_row + __popc(lanes & ((1U << lane) - 1));
      job.pair_of_row[row] = pair;
      job.row_of_pair[pair] = expert < routing.experts ? row : -1;
    }
    next_row += __popc(lanes);
  });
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

/// Combine, for rows of whole chunks and up to 32 slots. A thread takes one chunk, and has several
/// slots' loads in flight. The product before this has waited for the routing, so a lane looks up a
/// slot before the wait.
template <class Float>
__global__ void __launch_bounds__(kAddingThreads) add_rows(const __grid_constant__ Combine job) {
  constexpr int kAtOnce = std::is_same_v<Float, Float32> ? 4 : 8;
  const int64_t chunks = job.out.shape.columns / kChunk;
  const auto segments = static_cast<uint32_t>(ceil_div(chunks, kAddingThreads));
  const auto token = static_cast<int>(blockIdx.x / segments);
  const int64_t chunk = int64_t{blockIdx.x % segments} * kAddingThreads + threadIdx.x;
  const int slots = job.weights.slots();
  const bool has_slot = lane_index() < slots;
  const int own_row = has_slot ? job.row_of(token * slots + lane_index()) : -1;
  const float own_weight = has_slot ? job.weights.at(token, lane_index()) : 0.0F;
  ptx::wait_and_launch_dependents();
  float sums[kChunk] = {};
#pragma unroll 1
  for (int first = 0; first < slots; first += kAtOnce) {
    int rows[kAtOnce];
    FloatChunk<Float> loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      rows[i] = __shfl_sync(kAllLanes, own_row, first + i);
      if (chunk >= chunks) rows[i] = -1;
      if (rows[i] >= 0)
        loaded[i] = static_cast<const FloatChunk<Float>*>(job.rows.data)[rows[i] * chunks + chunk];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, first + i);
      if (rows[i] < 0) continue;
      float values[kChunk];
      widen<Float>(loaded[i], values);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) sums[j] += values[j] * weight;
    }
  }
  if (chunk >= chunks) return;
  const MutableView& out = job.out;
  auto* halves = static_cast<uint16_t*>(out.data) + token * out.strides.row + kChunk * chunk;
  if (out.dtype != DType::float32 && is_aligned(halves, sizeof(Chunk<uint16_t>))) {
    *reinterpret_cast<Chunk<uint16_t>*>(halves) =
        out.dtype == DType::bfloat16 ? narrow<BFloat16>(sums) : narrow<Float16>(sums);
    return;
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) store_element(out, token, kChunk * chunk + j, sums[j]);
}

/// Activate, for halves of whole chunks in the dtype of `out`. A thread takes one chunk of each.
template <class Float>
__global__ void __launch_bounds__(kAddingThreads)
    activate_halves(const __grid_constant__ Activate job) {
  const int64_t columns = job.out.shape.columns;
  const auto segments = static_cast<uint32_t>(ceil_div(columns, kAddingThreads * kChunk));
  const Position at{0, blockIdx.x / segments,
                    (int64_t{blockIdx.x % segments} * kAddingThreads + threadIdx.x) * kChunk};
  ptx::wait_and_launch_dependents();
  if (at.column >= columns) return;
  float gates[kChunk];
  float ups[kChunk];
  widen<Float>(FloatChunk<Float>::load(job.values, at), gates);
  widen<Float>(FloatChunk<Float>::load(job.values, {0, at.row, columns + at.column}), ups);
  const auto apply = [&](const Activation& activation) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) gates[i] = activate<GpuMath>(activation, gates[i], ups[i]);
  };
  // The usual case then has no branch and no clamp for each value.
  job.activation == Activation{} ? apply({}) : apply(job.activation);
  narrow<Float>(gates).store(job.out, at);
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
      &kHopperGroupedW8A8,  &kHopperGroupedDecodeW8A8,  &kMmaGroupedW8A8,  &kMmaGroupedFp8,  //
      &kHopperGroupedW4A8,  &kHopperGroupedDecodeW4A8,                                       //
      &kHopperGroupedW8A16, &kHopperGroupedDecodeW8A16, &kMmaGroupedW8A16,                   //
      &kHopperGroupedW4A16, &kHopperGroupedDecodeW4A16, &kMmaGroupedW4A16,                   //
      &kHopperGroupedGguf,  &kHopperGroupedDecodeGguf,  &kMmaGroupedGguf,                    //
      &kMmaGroupedWNA16,
  };
  for (const MatmulKernel& kernel : grouped_float32_kernels()) kernels.push_back(&kernel);
  kernels.push_back(&kGroupedGemv);
  return kernels;
}

class CudaExpertOps final : public ExpertOps {
 public:
  void topk_softmax(const TopkSoftmax& job, const Queue& queue) const override {
    constexpr int kFew = 4;
    const Grid grid{min_of(job.logits.shape.rows, kMaxBlocks), kWarpSize};
    visit_float(job.logits.dtype, [&]<class Float>(Float) {
      if (job.logits.shape.columns <= kFew * kWarpSize)
        return launch<choose_top_k<Float, kFew>>(grid, job, queue);
      launch<choose_top_k<Float, TopkSoftmax::kMaxExperts / kWarpSize>>(grid, job, queue);
    });
  }
  void route(const Route& job, const Queue& queue) const override {
    const int warps = clamped(ceil_div(job.routing.pairs, 2 * kWarpSize), 1, kSortingWarps);
    launch<sort_pairs>({job.routing.experts + 1, dim3(warps * kWarpSize)},
                       SortParams{job, FastDivisor(job.routing.slots)}, queue);
  }
  void gather(const Gather& job, const Queue& queue) const override {
    const int64_t row_bytes = job.x.shape.columns * size_of(job.x.dtype);
    if (job.weights.apply || row_bytes % sizeof(uint4) != 0 ||
        !has_aligned_rows(job.x, sizeof(uint4)))
      return launch_elements(job, queue);
    launch<copy_rows>({job.out.shape.rows, kThreads}, job, queue);
  }
  void activate(const Activate& job, const Queue& queue) const override {
    const Shape& shape = job.out.shape;
    const Grid grid{shape.rows * ceil_div(shape.columns, kAddingThreads * kChunk), kAddingThreads};
    if (job.activation.gate != Activation::Gate::first_half || job.values.dtype != job.out.dtype ||
        shape.columns % kChunk != 0 || grid.blocks > kMaxBlocks)
      return launch_elements(job, queue);
    visit_float(job.out.dtype,
                [&]<class Float>(Float) { launch<activate_halves<Float>>(grid, job, queue); });
  }
  void combine(const Combine& job, const Queue& queue) const override {
    const Shape& shape = job.out.shape;
    const Grid grid{shape.rows * ceil_div(shape.columns / kChunk, kAddingThreads), kAddingThreads};
    if (shape.columns % kChunk != 0 || grid.blocks > kMaxBlocks || job.weights.slots() > kWarpSize)
      return launch_elements(job, queue);
    if (job.rows.dtype == DType::bfloat16) return launch<add_rows<BFloat16>>(grid, job, queue);
    launch<add_rows<Float32>>(grid, job, queue);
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
