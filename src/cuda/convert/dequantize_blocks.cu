// GGUF blocks to floats. Most of the traffic is the output, so each thread reads the few bytes of
// its chunks straight from where they lie, and the cache joins neighbours' reads.
//
// Rows are cut into spans of 256 values, each for eight neighbouring threads. A thread's chunks
// then lie at constant distances, and share what their block has in common.
#include "cuda/convert/block_chunks.cuh"
#include "cuda/convert/floats.cuh"
#include "cuda/kernels.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSpan = 256;
constexpr int kSpanThreads = 8;
constexpr int kStep = kSpanThreads * kChunk;
constexpr int kChunks = kSpan / kStep;

struct Params {
  Dequantize job;
  int64_t row_spans;
  int64_t spans;
  float limit;
  /// Whether rows are contiguous, those of the output aligned, and there is no global scale.
  bool is_plain;
};

/// For any strides, any global scale, and values that may saturate.
template <class F>
TB_DEVICE void expand_carefully(const Params& p, const Position& first, const uint8_t* span) {
  const Dequantize& job = p.job;
  const float global_scale = job.global_scale.at(first, 1.0F);
  const int64_t end = min_of(first.column + kSpan, job.out.shape.columns);
#pragma unroll 1
  for (Position at = first; at.column < end; at.column += kStep) {
    float values[kChunk];
    BlockChunk<F, false>(span, job.codes.strides.column, at.column & (kSpan - 1)).decode(values);
#pragma unroll
    for (float& value : values) value = reference::scaled_block_value(value, global_scale, p.limit);
    visit_float(job.out.dtype,
                [&]<class Float>(Float) { narrow<Float>(values).store(job.out, at); });
  }
}

/// Returns false, having written nothing, if a value may saturate.
template <class F, bool Aligned>
TB_DEVICE bool expand_plainly(const Params& p, const Position& first, const uint8_t* span) {
  const MutableView& out = p.job.out;
  const uint32_t lead = threadIdx.x % kSpanThreads * kChunk;
  const auto length = static_cast<int>(min_of<int64_t>(out.shape.columns - first.column, kSpan));
  const auto is_inside = [&](int i) { return F::kValues == kSpan || i * kStep < length; };
  BlockChunk<F, Aligned> chunks[kChunks];
  bool fits = true;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    // A chunk beyond the row's end reads the first again, so that no branch parts the loads.
    chunks[i] = BlockChunk<F, Aligned>(span, 1, lead + (is_inside(i) ? i * kStep : 0));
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
      to[i * kSpanThreads] = narrow<Float>(values);
    });
  }
  return true;
}

template <class F>
__global__ void __launch_bounds__(kThreads) expand_spans(const __grid_constant__ Params p) {
  const Dequantize& job = p.job;
  const int64_t index =
      int64_t{blockIdx.x} * (kThreads / kSpanThreads) + threadIdx.x / kSpanThreads;
  const int64_t row = index / p.row_spans;
  const int64_t in_row = index - row * p.row_spans;
  Position first = row_position(job.out.shape, row);
  const uint8_t* span = element<uint8_t>(
      job.codes, {first.batch, first.row, in_row * (kSpan / F::kValues * F::kBytes)});
  first.column = in_row * kSpan + threadIdx.x % kSpanThreads * kChunk;
  ptx::follow_predecessor();
  if (index >= p.spans || first.column >= job.out.shape.columns) return;

  if (p.is_plain &&
      (is_aligned(span, kBlockAlignment<F>) ? expand_plainly<F, true>(p, first, span)
                                            : expand_plainly<F, false>(p, first, span))) {
    return;
  }
  expand_carefully<F>(p, first, span);
}

}  // namespace

void dequantize_blocks(const Dequantize& job, const Queue& queue) {
  const Shape& shape = job.out.shape;
  const int64_t row_spans = ceil_div(shape.columns, kSpan);
  const Params params{
      .job = job,
      .row_spans = row_spans,
      .spans = shape.batch * shape.rows * row_spans,
      .limit = visit_float(job.out.dtype, []<class Float>(Float) { return Float::kMax; }),
      .is_plain = has_contiguous_rows(job.codes) && has_aligned_rows(job.out, sizeof(uint4)) &&
                  !job.global_scale.present()};
  const Grid grid{ceil_div(params.spans, kThreads / kSpanThreads), kThreads};
  visit_gguf(job.format, [&]<class F>(F) { launch<expand_spans<F>>(grid, params, queue); });
}

}  // namespace tightbit::cuda
