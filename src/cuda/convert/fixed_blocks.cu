// Quantization to NVFP4 and the MX formats. Their blocks are so small that choosing a scale costs
// as much as encoding, so each thread has whole blocks to itself: a run of 32 neighbouring values.
#include "cuda/convert/codec.cuh"
#include "cuda/convert/shifted_run.cuh"
#include "cuda/convert/steps.h"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRunChunks = 4;
constexpr int kRun = kRunChunks * kChunk;

struct Params {
  Quantize job;
  Encoder encoder;
  int64_t row_runs;
  int64_t runs;
  RunReader reader;
};

/// `Aligned` says that all runs are whole, and that they and their codes start at multiples of 16.
template <class Float, class F, bool Aligned>
__global__ void __launch_bounds__(kThreads) quantize_runs(const __grid_constant__ Params p) {
  using Floats = FloatChunk<Float>;
  constexpr int kBlock = F::kFormat.block_size;
  constexpr int kBlockChunks = kBlock / kChunk;
  constexpr int kChunkWords = F::kCodeBits / 4;
  const Quantize& job = p.job;
  const int64_t run = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = run / p.row_runs;
  Position first = row_position(job.x.shape, row);
  first.column = (run - row * p.row_runs) * kRun;
  const auto chunk_at = [&](int chunk) {
    return Position{first.batch, first.row, first.column + chunk * kChunk};
  };
  ptx::wait_and_launch_dependents();
  if (run >= p.runs) return;

  Floats blocks[kRun / kBlock][kBlockChunks];
  auto& chunks = reinterpret_cast<Floats(&)[kRunChunks]>(blocks);
  if constexpr (Aligned) {
#pragma unroll
    for (int i = 0; i < kRunChunks; ++i)
      chunks[i] =
          reinterpret_cast<const Floats*>(element<typename Floats::Element>(job.x, first))[i];
  } else {
    p.reader.load(job.x, first, chunks);
  }
  float global_scale = 1.0F;
  if constexpr (F::kFormat.has_global_scale) {
    global_scale = static_cast<const float*>(
        job.encode.global_scale.data)[offset_of(job.encode.global_scale.strides, first)];
  }

  alignas(16) uint32_t words[kRunChunks * kChunkWords];
#pragma unroll
  for (int block = 0; block < kRun / kBlock; ++block) {
    if (!Aligned && first.column + block * kBlock >= job.x.shape.columns) break;
    const float largest = largest_magnitude<Float>(blocks[block]);
    const float scale = choose_scaling<F>({0.0F, largest}, job.policy, global_scale).scale;
    ScaleEntries{F::kScaleCoding}.store(
        job.scale.data, job.scale.offset({first.batch, first.row, first.column / kBlock + block}),
        scale);
    p.encoder.encode<Float>(FormatList<F>{}, blocks[block], {Encode::divisor(scale, global_scale)},
                            largest, [&](int i, const CodeChunk& codes) {
                              const int chunk = block * kBlockChunks + i;
                              if constexpr (Aligned) {
#pragma unroll
                                for (int word = 0; word < kChunkWords; ++word)
                                  words[chunk * kChunkWords + word] = codes.words[word];
                              } else {
                                store_codes(codes, F::kCodeBits, job.codes, chunk_at(chunk));
                              }
                            });
  }
  if constexpr (Aligned) {
    auto* out = reinterpret_cast<uint4*>(element<uint8_t>(
        job.codes, {first.batch, first.row, first.column / kRun * int{sizeof(words)}}));
#pragma unroll
    for (int i = 0; i < kChunkWords; ++i) out[i] = reinterpret_cast<const uint4*>(words)[i];
  }
}

}  // namespace

void quantize_fixed_blocks(const Quantize& job, const Queue& queue) {
  const Shape& shape = job.x.shape;
  const int64_t row_runs = ceil_div(shape.columns, kRun);
  const Params params{job, Encoder(job.format, queue.target), row_runs,
                      shape.batch * shape.rows * row_runs, RunReader(job.x)};
  const Grid grid{ceil_div(params.runs, kThreads), kThreads};
  const bool aligned = shape.columns % kRun == 0 && has_aligned_rows(job.x, sizeof(uint4)) &&
                       has_aligned_rows(job.codes, sizeof(uint4));
  visit_format(job.format, FixedFormats{}, [&]<class F>(F) {
    visit_float(job.x.dtype, [&]<class Float>(Float) {
      if (aligned) return launch<quantize_runs<Float, F, true>>(grid, params, queue);
      launch<quantize_runs<Float, F, false>>(grid, params, queue);
    });
  });
}

}  // namespace tightbit::cuda
