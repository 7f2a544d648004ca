// One symmetric scale for a dense tensor, in two launches. The first leaves the largest magnitude
// of each of its CTAs. They are few enough that every warp of the second joins them for
// itself, while its values are on their way.
#include "cuda/convert/codec.cuh"
#include "cuda/convert/steps.h"
#include "cuda/ptx/scalar.cuh"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kMaxParts = kWholeTensorScratchBytes / sizeof(float);
constexpr int kThreadChunks = 4;
constexpr int kMostThreads = 512;
/// Small blocks spread a small tensor over more of the GPU.
constexpr int kFewestThreads = 128;

struct Params {
  Encoder encoder;
  ByteScaleRule rule;
  const void* x;
  CodeChunk* codes;
  float* scale;
  float* of_part;
  int64_t chunks;
  int parts;
};

/// A tile is what a CTA holds at once. Zeros stand in for chunks beyond the end.
template <class Float>
TB_DEVICE void load_tile(const Params& p, int64_t first,
                         FloatChunk<Float> (&chunks)[kThreadChunks]) {
  const auto* x = static_cast<const FloatChunk<Float>*>(p.x) + first;
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    chunks[i] = first + i * blockDim.x < p.chunks ? x[i * blockDim.x] : FloatChunk<Float>{};
  }
}

/// Goes from the last tile to the first, which the encoder then finds in the cache.
template <class Float>
__global__ void __launch_bounds__(kMostThreads, 2)
    measure_tensor(const __grid_constant__ Params p) {
  const int tile = kThreadChunks * blockDim.x;
  int64_t first = ((p.chunks - 1) / tile - blockIdx.x) * tile + threadIdx.x;
  ptx::wait_and_launch_dependents();
  float largest = 0.0F;
  for (; first >= 0; first -= p.parts * tile) {
    FloatChunk<Float> chunks[kThreadChunks];
    load_tile<Float>(p, first, chunks);
    largest = ptx::max_magnitude(largest, largest_magnitude<Float>(chunks));
  }
  largest = largest_in_block(largest);
  if (threadIdx.x == 0) p.of_part[blockIdx.x] = largest;
}

template <class Float>
__global__ void __launch_bounds__(kFewestThreads) encode_tensor(const __grid_constant__ Params p) {
  const int64_t first = int64_t{blockIdx.x} * kThreadChunks * blockDim.x + threadIdx.x;
  ptx::wait_and_launch_dependents();
  FloatChunk<Float> chunks[kThreadChunks];
  load_tile<Float>(p, first, chunks);
  uint32_t parts[kMaxParts / kWarpSize];
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  const float* of_lane = p.of_part + lane;
#pragma unroll
  for (int i = 0; i < kMaxParts; i += kWarpSize) {
    parts[i / kWarpSize] = i < p.parts - lane ? bits_of(of_lane[i]) : 0U;
  }
  ptx::issue_loads(p.parts);

  uint32_t bits = 0;
#pragma unroll
  for (const uint32_t part : parts) bits = max(bits, part);
  const float largest = float_of(__reduce_max_sync(kAllLanes, bits));
  const float scale = p.rule.scale_for(largest);
  if (first == 0) *p.scale = scale;
  p.encoder.encode<Float>(ByteFormats{}, chunks, {scale, 0}, largest,
                          [&](int i, const CodeChunk& codes) {
                            const int64_t at = first + i * blockDim.x;
                            if (at < p.chunks) p.codes[at] = codes;
                          });
}

}  // namespace

bool is_whole_tensor(const Quantize& job) {
  return job.blocks.count() == 1 && job.policy.symmetric && is_among(job.format, ByteFormats{}) &&
         job.x.shape.count() % kChunk == 0 && is_dense(job.x) && is_dense(job.codes) &&
         is_aligned(job.x.data, sizeof(uint4)) && is_aligned(job.codes.data, sizeof(CodeChunk));
}

void quantize_whole_tensor(const Quantize& job, std::byte* scratch, const Queue& queue) {
  const int64_t chunks = job.x.shape.count() / kChunk;
  const int64_t small_tiles = ceil_div(chunks, kThreadChunks * kFewestThreads);
  const int threads = small_tiles <= kMaxParts ? kFewestThreads : kMostThreads;
  const Params params{.encoder = Encoder(job.format, queue.target),
                      .rule = ByteScaleRule(job.format, job.policy),
                      .x = job.x.data,
                      .codes = static_cast<CodeChunk*>(job.codes.data),
                      .scale = static_cast<float*>(job.scale.data),
                      .of_part = reinterpret_cast<float*>(scratch),
                      .chunks = chunks,
                      .parts = static_cast<int>(
                          min_of<int64_t>(ceil_div(chunks, kThreadChunks * threads), kMaxParts))};
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    launch<measure_tensor<Float>>({params.parts, static_cast<unsigned>(threads)}, params, queue);
    launch<encode_tensor<Float>>({small_tiles, kFewestThreads}, params, queue);
  });
}

}  // namespace tightbit::cuda
