// Scales and codes for blocks of any size. CTAs measure a part of a block each, a second
// kernel joins the parts into scales, and `encode` reads the values again.
#include "cuda/convert/codec.cuh"
#include "cuda/convert/steps.h"

namespace tightbit::cuda {
namespace {

/// Enough CTAs to keep any GPU's memory busy. No block of values has more parts.
constexpr int kMeasuringBlocks = 1024;

struct PartParams {
  Quantize job;
  /// Over one full block.
  Walk walk;
  int parts;
  /// [block][part]
  Range* ranges;
  int64_t first_block = 0;
};

/// Goes from the last tile to the first, which the encoder then finds in the cache.
template <class Float>
__global__ void __launch_bounds__(Walk::kThreads)
    measure_parts(const __grid_constant__ PartParams p) {
  const int64_t index = p.first_block + blockIdx.x;
  const Region region = p.job.region(p.job.block_position(index / p.parts));
  View x = p.job.x;
  x.data = element<typename Float::Storage>(x, region.first);
  x.shape = region.shape;
  ptx::wait_and_launch_dependents();

  Extremes<Float> extremes;
  for (int64_t tile = p.walk.tiles() - 1 - index % p.parts; tile >= 0; tile -= p.parts) {
    const Position start = p.walk.start(tile);
    if (start.row >= x.shape.rows) continue;
    FloatChunk<Float> chunks[Walk::kChunksPerThread];
#pragma unroll
    for (int i = 0; i < Walk::kChunksPerThread; ++i) {
      chunks[i] = FloatChunk<Float>::load(x, p.walk.chunk(start, i));
    }
#pragma unroll
    for (const FloatChunk<Float>& chunk : chunks) extremes.include(chunk);
  }
  extremes.merge_block();
  if (threadIdx.x == 0 && threadIdx.y == 0) p.ranges[index] = extremes.range();
}

/// One CTA for each block of values, and one thread for each part.
__global__ void __launch_bounds__(kMeasuringBlocks)
    scale_from_parts(const __grid_constant__ PartParams p) {
  const int64_t block = p.first_block + blockIdx.x;
  ptx::wait_and_launch_dependents();
  Extremes<Float32> extremes;
  if (threadIdx.x < p.parts) {
    const Range part = p.ranges[block * p.parts + threadIdx.x];
    extremes = {bits_of(part.lowest), bits_of(part.highest)};
  }
  extremes.merge_block();
  if (threadIdx.x == 0) {
    p.job.store(p.job.block_position(block), scaling_for(p.job, extremes.range()));
  }
}

int parts_for(const Quantize& job) {
  return static_cast<int>(
      min_of(ceil_div(int64_t{kMeasuringBlocks}, job.blocks.count()), Walk(job.block).tiles()));
}

}  // namespace

int64_t read_twice_scratch_bytes(const Quantize& job) {
  return job.blocks.count() * parts_for(job) * int64_t{sizeof(Range)};
}

void quantize_twice(const Quantize& job, std::byte* scratch, const Queue& queue) {
  const PartParams params{job, Walk(job.block), parts_for(job), reinterpret_cast<Range*>(scratch)};
  const Grid grid{job.blocks.count() * params.parts, params.walk.grid().threads};
  visit_float(job.x.dtype, [&]<class Float>(Float) {
    launch_in_pieces<measure_parts<Float>>(grid, params, queue);
  });
  launch_in_pieces<scale_from_parts>({job.blocks.count(), round_up(params.parts, kWarpSize)},
                                     params, queue);
  encode(job.encode, queue);
}

}  // namespace tightbit::cuda
