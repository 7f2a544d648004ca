// Codes to floats.
#include "cuda/convert/codec.cuh"
#include "cuda/decode_pair.cuh"
#include "cuda/kernels.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

struct Params {
  Dequantize job;
  Walk walk;
};

TB_DEVICE void decode(int format, const CodeChunk& codes, float (&values)[kChunk]) {
  FloatChunk<Float16> halves;
  visit_format(format, [&]<class F>(F) {
#pragma unroll
    for (int i = 0; i < halves.kWords; ++i) {
      halves.words[i] = decode_pair<F, Float16>(codes.words[i / 2] >> (i % 2 * 16), kInt8Origin);
    }
  });
  widen<Float16>(halves, values);
}

template <class Float>
__global__ void __launch_bounds__(Walk::kThreads)
    dequantize_chunks(const __grid_constant__ Params p) {
  const Dequantize& job = p.job;
  const Position start = p.walk.start(blockIdx.x);
  ptx::follow_predecessor();
  if (start.column >= job.out.shape.columns) return;

  CodeChunk chunks[Walk::kChunksPerThread];
  Scaling scalings[Walk::kChunksPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    const Position at = p.walk.chunk(start, i);
    chunks[i] = CodeChunk::load(job.codes, at);
    const bool differs = job.scale.varies_along_rows() && at.column < job.out.shape.columns;
    scalings[i] = i == 0 || differs ? job.scaling(at) : scalings[0];
  }
  const float global_scale = job.global_scale.at(start, 1.0F);
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    float values[kChunk];
    decode(job.format, chunks[i], values);
#pragma unroll
    for (float& value : values) value = scaled_value(value, scalings[i], global_scale, Float::kMax);
    narrow<Float>(values).store(job.out, p.walk.chunk(start, i));
  }
}

/// For blocks so narrow or so odd that a chunk would need several scales.
template <class Float>
__global__ void __launch_bounds__(Walk::kThreads)
    dequantize_elements(const __grid_constant__ Params p) {
  ptx::follow_predecessor();
  p.walk.for_each_element(blockIdx.x, [&](const Position& at) {
    visit_format(p.job.format,
                 [&]<class F>(F) { reference::dequantize_element<F, Float>(p.job, at); });
  });
}

}  // namespace

void dequantize(const Dequantize& job, const Queue& queue) {
  const Params params{job, Walk(job.out.shape)};
  visit_float(job.out.dtype, [&]<class Float>(Float) {
    if (chunks_share_entries(job.scale)) {
      launch<dequantize_chunks<Float>>(params.walk.grid(), params, queue);
    } else {
      launch<dequantize_elements<Float>>(params.walk.grid(), params, queue);
    }
  });
}

}  // namespace tightbit::cuda
