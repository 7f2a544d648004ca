// Normalize, with a CTA to a row.
#include "cuda/fused/rows.cuh"
#include "cuda/ptx/memory.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kShortRowThreads = 512;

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

/// Each of the two chunks counts only if the job has that step.
template <class Float>
TB_DEVICE void finish(const Normalize& job, float factor, const FloatChunk<Float>& of_weight,
                      const FloatChunk<Float>& of_residual, Values& values) {
  Values others;
  if (job.norm.present()) {
    widen<Float>(of_weight, others);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = job.norm.apply(values[j], factor, others[j]);
  }
  if (job.residual.data != nullptr) {
    widen<Float>(of_residual, others);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = others[j] + values[j] * job.residual_scale;
  }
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
      const auto load = [](const View& from, const Position& place) {
        return from.data == nullptr ? FloatChunk<Float>{} : FloatChunk<Float>::load(from, place);
      };
      finish<Float>(job, factor, load(p.weight, {0, 0, at.column}), load(job.residual, at),
                    held[i]);
      narrow<Float>(held[i]).store(job.out, at);
    }
  }
}

/// The usual case: aligned rows of whole chunks, whose operands all fit in registers. Their loads
/// are in flight together.
template <class Float>
__global__ void __launch_bounds__(kShortRowThreads)
    normalize_short_rows(const __grid_constant__ NormalizeParams p) {
  __shared__ float of_warp[kWarpSize];
  const Normalize& job = p.job;
  const int first = first_column(threadIdx.x, squares::kBlock);
  const auto exists = [&](int i) { return first + i * kChunkStep < job.x.shape.columns; };
  const auto chunks_of = [&](const auto& view, int64_t row) {
    return element<uint16_t>(view, {0, row, first});
  };
  const auto load = [&](const View& from, int64_t row, FloatChunk<Float>(&chunks)[kHeldChunks]) {
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      chunks[i] = {};
      if (from.data != nullptr && exists(i))
        chunks[i] =
            *reinterpret_cast<const FloatChunk<Float>*>(chunks_of(from, row) + i * kChunkStep);
    }
  };
  const int64_t row = p.first_block + blockIdx.x;
  if (job.norm.present() && exists(0))
    ptx::prefetch_to_l2(chunks_of(p.weight, 0) + threadIdx.x % kQuad * (kChunkStep - kChunk));
  ptx::wait_and_launch_dependents();

  FloatChunk<Float> x[kHeldChunks];
  FloatChunk<Float> factors[kHeldChunks];
  FloatChunk<Float> residual[kHeldChunks];
  load(job.x, row, x);
  load(p.weight, 0, factors);
  load(job.residual, row, residual);
  Values held[kHeldChunks];
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) widen<Float>(x[i], held[i]);
  const auto sum_row = [&](float shrink) {
    if (shrink != 1.0F) __syncthreads();
    return sum_squares(held, shrink, of_warp);
  };
  const float factor = job.norm.present() ? job.norm.inverse_rms.factor(sum_row) : 1.0F;
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) {
    finish<Float>(job, factor, factors[i], residual[i], held[i]);
    if (exists(i))
      *reinterpret_cast<FloatChunk<Float>*>(chunks_of(job.out, row) + i * kChunkStep) =
          narrow<Float>(held[i]);
  }
}

}  // namespace

void launch_normalize(const Normalize& job, const Queue& queue) {
  const Shape& shape = job.x.shape;
  const NormalizeParams params{
      job, View::matrix(job.norm.weight, job.x.dtype, 1, shape.columns, queue.device)};
  const auto threads = static_cast<unsigned>(
      min_of<int64_t>(threads_for_row(shape.columns, squares::kBlock), kMaxRowThreads));
  const auto is_whole = [](const View& view) {
    return view.data == nullptr || has_aligned_rows(view, sizeof(uint4));
  };
  const bool is_short = threads <= kShortRowThreads && shape.columns % kChunk == 0 &&
                        is_whole(job.x) && is_whole(params.weight) && is_whole(job.residual) &&
                        is_whole(job.out);
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    if constexpr (!std::is_same_v<Float, Float32>) {
      if (is_short)
        return launch_in_pieces<normalize_short_rows<Float>>({shape.rows, threads}, params, queue);
    }
    launch_in_pieces<normalize_rows<Float>>({shape.rows, threads}, params, queue);
  });
}

}  // namespace tightbit::cuda
