// The fused producers' values as floats, for any shape and strides. A thread block takes a row, a
// stretch at a time, and reads a norm's inputs twice.
#include "cuda/convert/producers.cuh"

namespace tightbit::cuda {
namespace {

struct Params {
  Production job;
  MutableView out;
  int64_t first_block = 0;
};

/// This thread's chunk `i` of the stretch that starts at `stretch`.
TB_DEVICE Position chunk_in(Position stretch, int i) {
  stretch.column += first_column(threadIdx.x, squares::kSpan) + i * kChunkStep;
  return stretch;
}

/// What is to be normalized. Returns the new residual, if there is one.
template <class Float>
TB_DEVICE FloatChunk<Float> load_sum(const Production& job, const Position& at, Values& values) {
  widen<Float>(FloatChunk<Float>::load(job.x, at), values);
  if (!job.adds_residual) return {};
  return add_residual<Float>(values, FloatChunk<Float>::load(job.other, at), job.rounds_sum);
}

template <class Float>
TB_DEVICE float sum_row(const Production& job, Position stretch, float shrink) {
  __shared__ float of_warp[kWarpSize];
  float sum = 0.0F;
  for (; stretch.column < job.x.shape.columns; stretch.column += squares::kStretch) {
    Values held[kHeldChunks];
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) load_sum<Float>(job, chunk_in(stretch, i), held[i]);
    sum += sum_squares(held, shrink, of_warp);
    __syncthreads();
  }
  return sum;
}

template <class Float>
__global__ void __launch_bounds__(kMaxRowThreads) produce_values(const __grid_constant__ Params p) {
  const Production& job = p.job;
  const bool is_norm = job.kind == Production::Kind::rms_norm;
  Position stretch = row_position(job.x.shape, p.first_block + blockIdx.x);
  ptx::follow_predecessor();

  const auto sum = [&](float shrink) { return sum_row<Float>(job, stretch, shrink); };
  const float factor = is_norm ? job.normalizer.factor(sum) : 1.0F;

  for (; stretch.column < job.x.shape.columns; stretch.column += squares::kStretch) {
#pragma unroll 1
    for (int i = 0; i < kHeldChunks; ++i) {
      const Position at = chunk_in(stretch, i);
      const FloatChunk<Float> factors = is_norm
                                            ? FloatChunk<Float>::load(job.weight, {0, 0, at.column})
                                            : FloatChunk<Float>::load(job.other, at);
      Values values;
      if (is_norm) {
        const FloatChunk<Float> new_residual = load_sum<Float>(job, at, values);
        if (job.adds_residual) new_residual.store(job.new_residual, at);
        multiply(values, factor);
      } else {
        apply_silu<Float>(FloatChunk<Float>::load(job.x, at), values);
      }
      multiply<Float>(values, factors, job.rounds_product);
      narrow<Float32>(values).store(p.out, at);
    }
  }
}

}  // namespace

void write_produced_values(const Production& job, float* values, const Queue& queue) {
  const Shape& shape = job.x.shape;
  const Params params{job, {values, DType::float32, shape, row_major(shape), queue.device}};
  const auto threads = static_cast<unsigned>(
      min_of<int64_t>(threads_for_row(shape.columns, squares::kSpan), kMaxRowThreads));
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    launch_in_pieces<produce_values<Float>>({shape.batch * shape.rows, threads}, params, queue);
  });
}

}  // namespace tightbit::cuda
