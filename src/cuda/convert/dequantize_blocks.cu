// GGUF blocks to floats. Most of the traffic is the output, so each thread reads the few bytes of
// its chunks straight from where they lie, and the cache joins neighbours' reads.
#include "cuda/convert/block_chunks.cuh"
#include "cuda/convert/floats.cuh"
#include "cuda/kernels.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

struct Params {
  Dequantize job;
  Walk walk;
  float limit;
};

template <class F, bool Aligned>
TB_DEVICE void store_chunk(const Params& p, const BlockChunk<F, Aligned>& chunk, const Position& at,
                           float global_scale) {
  const MutableView& out = p.job.out;
  float values[kChunk];
  chunk.decode(values);
  if (global_scale != 1.0F || !(chunk.bound() <= p.limit)) {
#pragma unroll
    for (float& value : values) value = reference::scaled_block_value(value, global_scale, p.limit);
  }
  visit_float(out.dtype, [&]<class Float>(Float) {
    using Floats = FloatChunk<Float>;
    if constexpr (Aligned) {
      auto* row = element<typename Floats::Element>(out, {at.batch, at.row, 0});
      *reinterpret_cast<Floats*>(row + at.column) = narrow<Float>(values);
    } else {
      narrow<Float>(values).store(out, at);
    }
  });
}

/// `Aligned` covers the output's rows too.
template <class F, bool Aligned>
__global__ void __launch_bounds__(Walk::kThreads) expand_blocks(const __grid_constant__ Params p) {
  constexpr int kAtOnce = Aligned ? Walk::kChunksPerThread : 1;
  const Dequantize& job = p.job;
  const int64_t columns = job.out.shape.columns;
  const Position start = p.walk.start(blockIdx.x);
  const uint8_t* row = element<uint8_t>(job.codes, {start.batch, start.row, 0});
  ptx::follow_predecessor();
  if (start.column >= columns) return;
  const float global_scale = job.global_scale.at(start, 1.0F);

#pragma unroll 1
  for (int first = 0; first < Walk::kChunksPerThread; first += kAtOnce) {
    // A chunk beyond the row's end reads the first again, so that no branch parts the loads.
    BlockChunk<F, Aligned> chunks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t column = p.walk.chunk(start, first + i).column;
      chunks[i] = BlockChunk<F, Aligned>(row, job.codes.strides.column,
                                         column < columns ? column : start.column);
    }
// One copy of the stores: the chunks move down, where indexing would cost their registers.
#pragma unroll 1
    for (int i = 0; i < kAtOnce; ++i) {
      const Position at = p.walk.chunk(start, first + i);
      if (at.column >= columns) return;
      store_chunk(p, chunks[0], at, global_scale);
#pragma unroll
      for (int j = 1; j < kAtOnce; ++j) chunks[j - 1] = chunks[j];
    }
  }
}

}  // namespace

void dequantize_blocks(const Dequantize& job, const Queue& queue) {
  const Params params{job, Walk(job.out.shape),
                      visit_float(job.out.dtype, []<class Float>(Float) { return Float::kMax; })};
  visit_gguf(job.format, [&]<class F>(F) {
    if (has_aligned_rows(job.codes, kBlockAlignment<F>) && has_aligned_rows(job.out, sizeof(uint4)))
      return launch<expand_blocks<F, true>>(params.walk.grid(), params, queue);
    launch<expand_blocks<F, false>>(params.walk.grid(), params, queue);
  });
}

}  // namespace tightbit::cuda
