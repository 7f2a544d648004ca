// cast, and quantization under known scales.
#include "cuda/convert/codec.cuh"
#include "cuda/kernels.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

struct Params {
  Encode job;
  Walk walk;
  Encoder encoder;
};

template <class Float>
__global__ void __launch_bounds__(Walk::kThreads) encode_chunks(const __grid_constant__ Params p) {
  const Encode& job = p.job;
  const Position start = p.walk.start(blockIdx.x);
  ptx::follow_predecessor();
  if (start.column >= job.x.shape.columns) return;

  FloatChunk<Float> chunks[Walk::kChunksPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    chunks[i] = FloatChunk<Float>::load(job.x, p.walk.chunk(start, i));
  }
  const float largest = largest_magnitude<Float>(chunks);
  if (!job.scale.varies_along_rows()) {
    return p.encoder.encode<Float>(
        chunks, job.scaling(start), largest,
        [&](int i, const CodeChunk& codes) { codes.store(job.codes, p.walk.chunk(start, i)); });
  }
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    const Position at = p.walk.chunk(start, i);
    if (at.column >= job.x.shape.columns) return;
    p.encoder.encode<Float>({chunks[i]}, job.scaling(at), largest,
                            [&](int, const CodeChunk& codes) { codes.store(job.codes, at); });
  }
}

/// For blocks so narrow or so odd that a chunk would need several scales.
__global__ void __launch_bounds__(Walk::kThreads)
    encode_elements(const __grid_constant__ Params p) {
  ptx::follow_predecessor();
  p.walk.for_each_element(blockIdx.x, [&](const Position& at) {
    const Scaling scaling = p.job.scaling(at);
    visit_format(p.job.format,
                 [&]<class F>(F) { reference::encode_element<F>(p.job, at, scaling); });
  });
}

}  // namespace

void encode(const Encode& job, const Queue& queue) {
  const Params params{job, Walk(job.x.shape), Encoder(job.format, queue.target)};
  const Grid grid = params.walk.grid();
  if (!chunks_share_entries(job.scale)) return launch<encode_elements>(grid, params, queue);
  visit_float(job.x.dtype,
              [&]<class Float>(Float) { launch<encode_chunks<Float>>(grid, params, queue); });
}

}  // namespace tightbit::cuda
