// The global scale of a tensor, from its largest finite magnitude.
#include "cuda/convert/floats.cuh"
#include "cuda/convert/steps.h"

namespace tightbit::cuda {
namespace {

constexpr int kMaxParts = kGlobalScaleScratchBytes / sizeof(float);

struct Params {
  View x;
  Walk walk;
  int format;
  int parts;
  float* of_part;
  float* global_scale;
};

TB_DEVICE void finish(const Params& p, float largest, bool is_whole) {
  Extremes<Float32> extremes{.highest = bits_of(largest)};
  extremes.merge_block();
  if (threadIdx.x != 0 || threadIdx.y != 0) return;
  largest = extremes.range().highest;
  if (is_whole) {
    *p.global_scale = visit_format(
        p.format, [&]<class F>(F) { return tightbit::choose_global_scale<F>(largest); });
  } else {
    p.of_part[blockIdx.x] = largest;
  }
}

/// Goes from the last tile to the first, which the next kernel then finds in the cache.
template <class Float>
__global__ void __launch_bounds__(Walk::kThreads) measure_finite(const __grid_constant__ Params p) {
  ptx::wait_and_launch_dependents();
  float largest = 0.0F;
  for (int64_t tile = p.walk.tiles() - 1 - blockIdx.x; tile >= 0; tile -= p.parts) {
    const Position start = p.walk.start(tile);
    FloatChunk<Float> chunks[Walk::kChunksPerThread];
#pragma unroll
    for (int i = 0; i < Walk::kChunksPerThread; ++i) {
      chunks[i] = FloatChunk<Float>::load(p.x, p.walk.chunk(start, i));
    }
    if (const float all = largest_magnitude<Float>(chunks); is_finite(all)) {
      largest = max_of(largest, all);
      continue;
    }
#pragma unroll
    for (const FloatChunk<Float>& chunk : chunks) {
      float values[kChunk];
      widen<Float>(chunk, values);
#pragma unroll
      for (const float value : values) {
        if (is_finite(value)) largest = max_of(largest, fabsf(value));
      }
    }
  }
  finish(p, largest, p.parts == 1);
}

__global__ void __launch_bounds__(kMaxParts) merge_parts(const __grid_constant__ Params p) {
  ptx::wait_and_launch_dependents();
  finish(p, threadIdx.x < p.parts ? p.of_part[threadIdx.x] : 0.0F, /*is_whole=*/true);
}

}  // namespace

void choose_global_scale(const Quantize& job, std::byte* scratch, const Queue& queue) {
  const Walk walk(job.x.shape);
  const Params params{job.x,
                      walk,
                      job.format,
                      static_cast<int>(clamped<int64_t>(walk.tiles(), 1, kMaxParts)),
                      reinterpret_cast<float*>(scratch),
                      job.new_global_scale};
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    launch<measure_finite<Float>>({params.parts, walk.grid().threads}, params, queue);
  });
  if (params.parts > 1) launch<merge_parts>({1, round_up(params.parts, kWarpSize)}, params, queue);
}

}  // namespace tightbit::cuda
