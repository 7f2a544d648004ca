// The steps on either side of attention: Rotate, and MergeAttention.
#include <bit>

#include "cuda/fused/rows.cuh"
#include "cuda/matmul/common/fast_divisor.h"

namespace tightbit::cuda {
namespace {

constexpr int kRotatingWarps = 4;
constexpr int kThreads = kRotatingWarps * kWarpSize;

struct RotateParams {
  Rotate job;
  int64_t first_block = 0;
};

template <class Float>
TB_DEVICE float value_at(const void* row, int column) {
  return Float::widen(static_cast<const typename Float::Storage*>(row)[column]);
}

/// In the order of numeric/fused.h: a lane is one leaf of each block.
template <class Float>
TB_DEVICE float sum_squares_of_head(const void* head, int size, float shrink) {
  constexpr int kBlocks = RotaryArguments::kMaxNormalizedHead / squares::kBlock;
  static_assert(kBlocks == 4 && squares::kLeaves == kWarpSize);
  float sums[kBlocks] = {};
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block * squares::kBlock >= size) break;
#pragma unroll
    for (int i = 0; i < squares::kLeafValues; ++i) {
      const int column = block * squares::kBlock + i * squares::kLeaves + threadIdx.x;
      const float value = column < size ? value_at<Float>(head, column) * shrink : 0.0F;
      sums[block] = fmaf(value, value, sums[block]);
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      sums[block] += __shfl_xor_sync(kAllLanes, sums[block], distance);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/// For any heads. A warp takes one.
template <class Float>
__global__ void __launch_bounds__(kThreads) rotate_heads(const __grid_constant__ RotateParams p) {
  const Rotate& job = p.job;
  const int64_t index = (p.first_block + blockIdx.x) * kRotatingWarps + threadIdx.y;
  const Position token = row_position(job.qkv.shape, index / job.heads());
  const int64_t own = index % job.heads();
  ptx::wait_and_launch_dependents();
  if (index >= job.qkv.shape.batch * job.qkv.shape.rows * job.heads()) return;
  const Rotate::Head head = job.head(token, own);
  if (head.to == nullptr) return;

  const auto sum = [&](float shrink) {
    return sum_squares_of_head<Float>(head.from, job.head_size, shrink);
  };
  const float factor = head.norm.present() ? head.norm.inverse_rms.factor(sum) : 1.0F;
  const auto x = [&](int column) {
    const float value = value_at<Float>(head.from, column);
    return head.norm.present()
               ? head.norm.apply(value, factor, value_at<Float>(head.norm.weight, column))
               : value;
  };
  const auto store = [&](int column, float value) {
    auto* to = static_cast<typename Float::Storage*>(head.to) + column;
    for (int copy = 0; copy < head.copies; ++copy)
      to[copy * job.copy_stride] = Float::narrow(value);
  };
  const void* cos = element<typename Float::Storage>(job.cos, token);
  const void* sin = element<typename Float::Storage>(job.sin, token);
  for (int i = threadIdx.x; i < head.pairs; i += kWarpSize) {
    const int entry = i + job.table_step;
    const float first = x(i);
    const float second = x(i + head.pairs);
    const float rotated[] = {
        first * value_at<Float>(cos, i) - second * value_at<Float>(sin, i),
        second * value_at<Float>(cos, entry) + first * value_at<Float>(sin, entry)};
    store(i, rotated[0]);
    store(i + head.pairs, rotated[1]);
  }
  for (int i = 2 * head.pairs + threadIdx.x; i < job.head_size; i += kWarpSize) store(i, x(i));
}

struct ChunkParams {
  Rotate job;
  /// A head has two to this power of threads.
  int head_bits;
  /// The CTAs of a token, and the tokens of a sequence.
  FastDivisor token_blocks;
  FastDivisor tokens;
  /// The CTAs that do the same work, each for a share of the queries' copies.
  FastDivisor twins;
};

/// For aligned 16-bit heads that are rotated whole. A thread takes a chunk of each half.
template <class Float>
__global__ void __launch_bounds__(kThreads) rotate_chunks(const __grid_constant__ ChunkParams p) {
  using Halves = FloatChunk<Float>;
  const Rotate& job = p.job;
  const uint32_t block = p.twins.divide(blockIdx.x);
  const auto twin = static_cast<int>(blockIdx.x - block * p.twins.value());
  const uint32_t row = p.token_blocks.divide(block);
  const uint32_t thread = (block - row * p.token_blocks.value()) * kThreads + threadIdx.x;
  const uint32_t sequence = p.tokens.divide(row);
  const Position token{sequence, row - sequence * p.tokens.value(), 0};
  const int column = (thread & ((1 << p.head_bits) - 1)) * kChunk;
  const bool exists = thread >> p.head_bits < job.heads();
  ptx::wait_and_launch_dependents();

  const Rotate::Head head = job.head(token, exists ? thread >> p.head_bits : 0);
  const auto load = [&](const void* from, int step, Values(&values)[2]) {
    const uint16_t* first = static_cast<const uint16_t*>(from) + column;
    widen<Float>(*reinterpret_cast<const Halves*>(first), values[0]);
    widen<Float>(*reinterpret_cast<const Halves*>(first + step), values[1]);
  };
  Values x[2];
  Values cos[2];
  Values sin[2];
  load(head.from, job.pairs, x);
  load(element<uint16_t>(job.cos, token), job.table_step, cos);
  load(element<uint16_t>(job.sin, token), job.table_step, sin);
  if (!exists || head.to == nullptr) return;
  if (head.pairs > 0) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float first = x[0][i];
      x[0][i] = first * cos[0][i] - x[1][i] * sin[0][i];
      x[1][i] = x[1][i] * cos[1][i] + first * sin[1][i];
    }
  }
  const Halves rotated[2] = {narrow<Float>(x[0]), narrow<Float>(x[1])};
  for (int copy = twin; copy < head.copies; copy += static_cast<int>(p.twins.value())) {
    uint16_t* to = static_cast<uint16_t*>(head.to) + copy * job.copy_stride + column;
    *reinterpret_cast<Halves*>(to) = rotated[0];
    *reinterpret_cast<Halves*>(to + job.pairs) = rotated[1];
  }
}

bool suits_chunks(const Rotate& job) {
  const auto is_whole = [](const View& view) { return has_aligned_rows(view, sizeof(uint4)); };
  const auto are_whole = [&](const Heads& heads) {
    return is_whole(heads.first) && heads.stride % kChunk == 0;
  };
  return job.qkv.dtype != DType::float32 && !job.query_norm.present() && !job.key_norm.present() &&
         2 * job.pairs == job.head_size && job.pairs >= kChunk &&
         std::has_single_bit(static_cast<unsigned>(job.pairs)) && job.copy_stride % kChunk == 0 &&
         job.qkv.shape.count() <= kMaxBlocks && is_whole(job.qkv) && is_whole(job.cos) &&
         is_whole(job.sin) && are_whole(job.queries) && are_whole(job.keys) &&
         are_whole(job.values);
}

constexpr int kMostSlices = 8;
constexpr int kPartsAtOnce = 5;

/// A CTA takes kThreads columns of a row, and its slices share the parts. The kernel runs once
/// between long ones, so its code is cold and must be short. The product after it may load its
/// weight while attention runs.
template <class Float>
__global__ void __launch_bounds__(kThreads* kMostSlices)
    merge_parts(const __grid_constant__ MergeAttention job) {
  __shared__ SoftmaxSum of_slice[kMostSlices][kThreads];
  const auto parts = static_cast<int>(job.parts.shape.batch);
  const auto slices = static_cast<int>(blockDim.y);
  const auto blocks = static_cast<uint32_t>(ceil_div(job.out.shape.columns, kThreads));
  const uint32_t row = blockIdx.x / blocks;
  const int64_t own = blockIdx.x % blocks * kThreads + threadIdx.x;
  const int64_t column = min_of(own, job.out.shape.columns - 1);
  const auto* log_sums = element<float>(job.log_sums, {0, 0, row});
  const auto* values = element<typename Float::Storage>(job.parts, {0, row, column});
  ptx::launch_dependents_and_wait();

  SoftmaxSum sum = threadIdx.y == 0 ? job.of_sink(row) : SoftmaxSum{SoftmaxSum::kLeast, 0.0F, 0.0F};
#pragma unroll 1
  for (int first = threadIdx.y; first < parts; first += kPartsAtOnce * slices) {
    SoftmaxSum loaded[kPartsAtOnce];
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const int part = min(first + i * slices, parts - 1);
      loaded[i] = SoftmaxSum::of_part(log_sums[part * job.log_sums.strides.row],
                                      Float::widen(values[part * job.parts.strides.batch]));
    }
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (first + i * slices < parts) sum.add(loaded[i]);
    }
  }
  of_slice[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || own != column) return;
#pragma unroll 1
  for (int slice = 1; slice < slices; ++slice) sum.add(of_slice[slice][threadIdx.x]);
  *element<typename Float::Storage>(job.out, {0, row, column}) = Float::narrow(sum.mean());
}

}  // namespace

void launch_rotate(const Rotate& job, const Queue& queue) {
  const Shape& shape = job.qkv.shape;
  visit_float(job.qkv.dtype, [&]<class Float>(Float) {
    if constexpr (!std::is_same_v<Float, Float32>) {
      if (suits_chunks(job)) {
        const int head_bits = std::countr_zero(static_cast<unsigned>(job.pairs / kChunk));
        const int64_t blocks = ceil_div(job.heads() << head_bits, kThreads);
        constexpr int kCopiesOfTwin = 4;
        const int64_t twins = min_of<int64_t>(ceil_div(job.query_copies, kCopiesOfTwin), kChunk);
        return launch<rotate_chunks<Float>>(
            {shape.batch * shape.rows * blocks * twins, kThreads},
            ChunkParams{job, head_bits, FastDivisor(blocks), FastDivisor(shape.rows),
                        FastDivisor(twins)},
            queue);
      }
    }
    const int64_t warps = shape.batch * shape.rows * job.heads();
    const Grid grid{ceil_div(warps, kRotatingWarps), dim3(kWarpSize, kRotatingWarps)};
    launch_in_pieces<rotate_heads<Float>>(grid, RotateParams{job}, queue);
  });
}

void launch_merge(const MergeAttention& job, const Queue& queue) {
  visit_float(job.out.dtype, [&]<class Float>(Float) {
    const Shape& shape = job.parts.shape;
    const auto slices =
        static_cast<unsigned>(min_of<int64_t>(ceil_div(shape.batch, kPartsAtOnce), kMostSlices));
    launch<merge_parts<Float>>(
        {shape.rows * ceil_div(shape.columns, kThreads), dim3(kThreads, slices)}, job, queue);
  });
}

}  // namespace tightbit::cuda
