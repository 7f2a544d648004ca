// GGUF blocks to floats. Most of the traffic is the output, so each thread reads the few bytes of
// its chunks straight from where they lie, and the cache joins neighbours' reads.
//
// Rows are cut into segments of 256 values, each for eight neighbouring threads. A thread's chunks
// then lie at constant distances, and share what their block has in common.
#include "cuda/convert/floats.cuh"
#include "cuda/convert/gguf_chunks.cuh"
#include "cuda/kernels.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSegment = 256;
constexpr int kSegmentThreads = 8;
constexpr int kStep = kSegmentThreads * kChunk;
constexpr int kChunks = kSegment / kStep;

struct Params {
  Dequantize job;
  int64_t row_segments;
  int64_t segments;
  float limit;
  /// Whether rows are contiguous, those of the output aligned, and there is no global scale.
  bool is_plain;
};

/// For any strides, any global scale, and values that may saturate.
template <class F>
TB_DEVICE void expand_carefully(const Params& p, const Position& first, const uint8_t* segment) {
  const Dequantize& job = p.job;
  const float global_scale = job.global_scale.at(first, 1.0F);
  const int64_t end = min_of(first.column + kSegment, job.out.shape.columns);
#pragma unroll 1
  for (Position at = first; at.column < end; at.column += kStep) {
    float values[kChunk];
    GgufChunk<F, false>(segment, job.codes.strides.column, at.column & (kSegment - 1))
        .decode(values);
#pragma unroll
    for (float& value : values) value = reference::scaled_block_value(value, global_scale, p.limit);
    visit_float(job.out.dtype,
                [&]<class Float>(Float) { narrow<Float>(values).store(job.out, at); });
  }
}

/// Returns false, having written nothing, if a value may saturate.
template <class F, bool Aligned>
TB_DEVICE bool expand_plainly(const Params& p, const Position& first, const uint8_t* segment) {
  const MutableView& out = p.job.out;
  const uint32_t lead = threadIdx.x % kSegmentThreads * kChunk;
  const auto length = static_cast<int>(min_of<int64_t>(out.shape.columns - first.column, kSegment));
  const auto is_inside = [&](int i) { return F::kValues == kSegment || i * kStep < length; };
  GgufChunk<F, Aligned> chunks[kChunks];
  bool fits = true;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    // A chunk beyond the row's end reads the first again, so that no branch parts the loads.
    chunks[i] = GgufChunk<F, Aligned>(segment, 1, lead + (is_inside(i) ? i * kStep : 0));
    fits &= chunks[i].bound() <= p.limit;
  }
  if (!fits) return false;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (!is_inside(i)) break;
    float values[kChunk];
    chunks[i].decode(values);
    visit_float(out.dtype, [&]<class Float>(Float) {
      using Floats = FloatChunk<Float>;
      auto* to = reinterpret_cast<Floats*>(element<typename Floats::Element>(out, first));
      to[i * kSegmentThreads] = narrow<Float>(values);
    });
  }
  return true;
}

template <class F>
__global__ void __launch_bounds__(kThreads) expand_segments(const __grid_constant__ Params p) {
  const Dequantize& job = p.job;
  const int64_t index =
      int64_t{blockIdx.x} * (kThreads / kSegmentThreads) + threadIdx.x / kSegmentThreads;
  const int64_t row = index / p.row_segments;
  const int64_t in_row = index - row * p.row_segments;
  Position first = row_position(job.out.shape, row);
  const uint8_t* segment = element<uint8_t>(
      job.codes, {first.batch, first.row, in_row * (kSegment / F::kValues * F::kBytes)});
  first.column = in_row * kSegment + threadIdx.x % kSegmentThreads * kChunk;
  ptx::wait_and_launch_dependents();
  if (index >= p.segments || first.column >= job.out.shape.columns) return;

  if (p.is_plain &&
      (is_aligned(segment, kBlockAlignment<F>) ? expand_plainly<F, true>(p, first, segment)
                                               : expand_plainly<F, false>(p, first, segment))) {
    return;
  }
  expand_carefully<F>(p, first, segment);
}

}  // namespace

void dequantize_gguf(const Dequantize& job, const Queue& queue) {
  const Shape& shape = job.out.shape;
  const int64_t row_segments = ceil_div(shape.columns, kSegment);
  const Params params{
      .job = job,
      .row_segments = row_segments,
      .segments = shape.batch * shape.rows * row_segments,
      .limit = visit_float(job.out.dtype, []<class Float>(Float) { return Float::kMax; }),
      .is_plain = has_contiguous_rows(job.codes) && has_aligned_rows(job.out, sizeof(uint4)) &&
                  !job.global_scale.present()};
  const Grid grid{ceil_div(params.segments, kThreads / kSegmentThreads), kThreads};
  visit_gguf(job.format, [&]<class F>(F) { launch<expand_segments<F>>(grid, params, queue); });
}

}  // namespace tightbit::cuda
