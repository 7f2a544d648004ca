// Normalize, with a CTA to a row, and Rotate, with a warp to a head.
#include "cuda/fused/rows.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kRotatingWarps = 4;

struct NormalizeParams {
  Normalize job;
  /// The norm's, as one row.
  View weight;
  int64_t first_block = 0;
};

template <class Float>
TB_DEVICE void load_held(const View& from, const Position& segment, Values (&held)[kHeldChunks]) {
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i)
    widen<Float>(FloatChunk<Float>::load(from, chunk_in(segment, i)), held[i]);
}

/// A row of one segment stays in registers. A longer one is read twice.
template <class Float>
__global__ void __launch_bounds__(kMaxRowThreads)
    normalize_rows(const __grid_constant__ NormalizeParams p) {
  __shared__ float of_warp[kWarpSize];
  const Normalize& job = p.job;
  const int64_t columns = job.x.shape.columns;
  const Position row{0, p.first_block + blockIdx.x, 0};
  ptx::wait_and_launch_dependents();

  Values held[kHeldChunks];
  const auto sum_row = [&](float shrink) {
    float sum = 0.0F;
    for (Position segment = row; segment.column < columns; segment.column += squares::kSegment) {
      load_held<Float>(job.x, segment, held);
      sum += sum_squares(held, shrink, of_warp);
      __syncthreads();
    }
    return sum;
  };
  const float factor = job.norm.present() ? job.norm.inverse_rms.factor(sum_row) : 1.0F;

  for (Position segment = row; segment.column < columns; segment.column += squares::kSegment) {
    if (!job.norm.present() || columns > squares::kSegment) load_held<Float>(job.x, segment, held);
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const Position at = chunk_in(segment, i);
      Values others;
      if (job.norm.present()) {
        widen<Float>(FloatChunk<Float>::load(p.weight, {0, 0, at.column}), others);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) held[i][j] = job.norm.apply(held[i][j], factor, others[j]);
      }
      if (job.residual.data != nullptr) {
        widen<Float>(FloatChunk<Float>::load(job.residual, at), others);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) held[i][j] = others[j] + held[i][j] * job.residual_scale;
      }
      narrow<Float>(held[i]).store(job.out, at);
    }
  }
}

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

template <class Float>
__global__ void __launch_bounds__(kRotatingWarps* kWarpSize)
    rotate_heads(const __grid_constant__ RotateParams p) {
  const Rotate& job = p.job;
  const int64_t index = (p.first_block + blockIdx.x) * kRotatingWarps + threadIdx.y;
  const Position token = row_position(job.qkv.shape, index / job.heads());
  const Rotate::Head head = job.head(token, index % job.heads());
  ptx::wait_and_launch_dependents();
  if (index >= job.qkv.shape.batch * job.qkv.shape.rows * job.heads()) return;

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
  auto* to = static_cast<typename Float::Storage*>(head.to);
  const void* cos = element<typename Float::Storage>(job.cos, token);
  const void* sin = element<typename Float::Storage>(job.sin, token);
  for (int i = threadIdx.x; i < head.pairs; i += kWarpSize) {
    const int entry = i + job.table_step;
    const float first = x(i);
    const float second = x(i + head.pairs);
    const float rotated[] = {
        first * value_at<Float>(cos, i) - second * value_at<Float>(sin, i),
        second * value_at<Float>(cos, entry) + first * value_at<Float>(sin, entry)};
    to[i] = Float::narrow(rotated[0]);
    to[i + head.pairs] = Float::narrow(rotated[1]);
  }
  for (int i = 2 * head.pairs + threadIdx.x; i < job.head_size; i += kWarpSize)
    to[i] = Float::narrow(x(i));
}

}  // namespace

void launch_normalize(const Normalize& job, const Queue& queue) {
  const Shape& shape = job.x.shape;
  const NormalizeParams params{
      job, View::matrix(job.norm.weight, job.x.dtype, 1, shape.columns, queue.device)};
  const auto threads = static_cast<unsigned>(
      min_of<int64_t>(threads_for_row(shape.columns, squares::kBlock), kMaxRowThreads));
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    launch_in_pieces<normalize_rows<Float>>({shape.rows, threads}, params, queue);
  });
}

void launch_rotate(const Rotate& job, const Queue& queue) {
  const int64_t warps = job.qkv.shape.batch * job.qkv.shape.rows * job.heads();
  const Grid grid{ceil_div(warps, kRotatingWarps), dim3(kWarpSize, kRotatingWarps)};
  visit_float(job.qkv.dtype, [&]<class Float>(Float) {
    launch_in_pieces<rotate_heads<Float>>(grid, RotateParams{job}, queue);
  });
}

}  // namespace tightbit::cuda
