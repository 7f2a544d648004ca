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
  ptx::wait_and_launch_dependents();
  if (start.column >= job.x.shape.columns) return;

  FloatChunk<Float> chunks[Walk::kChunksPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    chunks[i] = FloatChunk<Float>::load(job.x, p.walk.chunk(start, i));
  }
  const float largest = largest_magnitude<Float>(chunks);
  const Scaling first = job.scaling(start);
  // One copy of the encoders: the chunks move down, where indexing them would cost their registers.
#pragma unroll 1
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    const Position at = p.walk.chunk(start, i);
    if (at.column >= job.x.shape.columns) return;
    CodeChunk codes;
    p.encoder.encode<Float>(ElementFormats{}, {chunks[0]},
                            i > 0 && job.scale.varies_along_rows() ? job.scaling(at) : first,
                            largest, [&](int, const CodeChunk& encoded) { codes = encoded; });
    store_codes(codes, p.encoder.bits, job.codes, at);
#pragma unroll
    for (int j = 1; j < Walk::kChunksPerThread; ++j) chunks[j - 1] = chunks[j];
  }
}

/// The same for whole, aligned chunks of 8-bit codes, with no more than one scale to a row.
template <class Float>
__global__ void __launch_bounds__(Walk::kThreads) encode_rows(const __grid_constant__ Params p) {
  using Floats = FloatChunk<Float>;
  const Encode& job = p.job;
  const Position start = p.walk.start(blockIdx.x);
  const auto* x = element<typename Floats::Element>(job.x, {start.batch, start.row, 0});
  uint8_t* codes = element<uint8_t>(job.codes, {start.batch, start.row, 0});
  const auto column = [&](int i) { return p.walk.chunk(start, i).column; };
  ptx::wait_and_launch_dependents();
  if (start.column >= job.x.shape.columns) return;

  Floats chunks[Walk::kChunksPerThread] = {};
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    if (column(i) < job.x.shape.columns)
      chunks[i] = *reinterpret_cast<const Floats*>(x + column(i));
  }
  p.encoder.encode<Float>(ByteFormats{}, chunks, job.scaling(start),
                          largest_magnitude<Float>(chunks), [&](int i, const CodeChunk& chunk) {
                            if (column(i) < job.x.shape.columns)
                              *reinterpret_cast<CodeChunk*>(codes + column(i)) = chunk;
                          });
}

/// For blocks so narrow or so odd that a chunk would need several scales.
__global__ void __launch_bounds__(Walk::kThreads, 2)
    encode_elements(const __grid_constant__ Params p) {
  ptx::wait_and_launch_dependents();
  p.walk.for_each_element(blockIdx.x, [&](Position at) {
    if (at.column * p.encoder.bits % 8 != 0) return;
    at.column = at.column * p.encoder.bits / 8;
    visit_format(p.job.format, [&]<class F>(F) { reference::encode_byte<F>(p.job, at); });
  });
}

}  // namespace

void encode(const Encode& job, const Queue& queue) {
  const Params params{job, Walk(job.x.shape), Encoder(job.format, queue.target)};
  const Grid grid = params.walk.grid();
  if (!chunks_share_entries(job.scale)) return launch<encode_elements>(grid, params, queue);
  const bool by_rows = is_among(job.format, ByteFormats{}) && !job.scale.varies_along_rows() &&
                       has_whole_chunks(job.x, job.codes, job.format);
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    if (by_rows) return launch<encode_rows<Float>>(grid, params, queue);
    launch<encode_chunks<Float>>(grid, params, queue);
  });
}

}  // namespace tightbit::cuda
