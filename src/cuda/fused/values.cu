// The fused ops' values as floats, for any shape and strides. A CTA takes a row, a
// segment at a time, and reads a norm's inputs twice.
#include "cuda/fused/rows.cuh"

namespace tightbit::cuda {
namespace {

struct Params {
  FusedOp job;
  MutableView out;
  int64_t first_block = 0;
};

/// What is to be normalized. Returns the new residual, if there is one.
template <class Float>
TB_DEVICE FloatChunk<Float> load_sum(const FusedOp& job, const Position& at, Values& values) {
  widen<Float>(FloatChunk<Float>::load(job.x, at), values);
  if (!job.adds_residual) return {};
  return add_residual<Float>(values, FloatChunk<Float>::load(job.other, at), job.rounds_sum);
}

template <class Float>
TB_DEVICE float sum_row(const FusedOp& job, Position segment, float shrink) {
  __shared__ float of_warp[kWarpSize];
  float sum = 0.0F;
  for (; segment.column < job.x.shape.columns; segment.column += squares::kSegment) {
    Values held[kHeldChunks];
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) load_sum<Float>(job, chunk_in(segment, i), held[i]);
    sum += sum_squares(held, shrink, of_warp);
    __syncthreads();
  }
  return sum;
}

template <class Float>
__global__ void __launch_bounds__(kMaxRowThreads) fused_values(const __grid_constant__ Params p) {
  const FusedOp& job = p.job;
  const bool is_norm = job.kind == FusedOp::Kind::rms_norm;
  Position segment = row_position(job.x.shape, p.first_block + blockIdx.x);
  ptx::wait_and_launch_dependents();

  const auto sum = [&](float shrink) { return sum_row<Float>(job, segment, shrink); };
  const float factor = is_norm ? job.inverse_rms.factor(sum) : 1.0F;

  for (; segment.column < job.x.shape.columns; segment.column += squares::kSegment) {
#pragma unroll 1
    for (int i = 0; i < kHeldChunks; ++i) {
      const Position at = chunk_in(segment, i);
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

void write_fused_values(const FusedOp& job, float* values, const Queue& queue) {
  const Shape& shape = job.x.shape;
  const Params params{job, {values, DType::float32, shape, row_major(shape), queue.device}};
  const auto threads = static_cast<unsigned>(
      min_of<int64_t>(threads_for_row(shape.columns, squares::kBlock), kMaxRowThreads));
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    launch_in_pieces<fused_values<Float>>({shape.batch * shape.rows, threads}, params, queue);
  });
}

}  // namespace tightbit::cuda
