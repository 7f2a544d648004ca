// Scales under the "mse" rule. A team of threads tries each candidate on one block, which it reads
// again every time: the cache has it.
#include "cuda/convert/floats.cuh"
#include "cuda/convert/steps.h"
#include "cuda/convert/teams.h"
#include "formats/scale_search.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kValuesPerThread = 16;

/// The lanes of this thread's team within its warp. Teams that share a warp may part ways.
TB_DEVICE uint32_t team_lanes() {
  if (blockDim.x >= kWarpSize) return kAllLanes;
  return ((1U << blockDim.x) - 1) << (threadIdx.y * blockDim.x % kWarpSize);
}

TB_DEVICE uint64_t sum_over_team(uint64_t sum) {
  const auto over_lanes = [&](int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      sum += __shfl_xor_sync(team_lanes(), sum, distance);
    }
  };
  over_lanes(min(blockDim.x, kWarpSize));
  if (blockDim.x <= kWarpSize) return sum;

  __shared__ uint64_t of_warp[kMaxTeam / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  __syncthreads();
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = lane < blockDim.x / kWarpSize ? of_warp[lane] : 0;
  over_lanes(kWarpSize);
  return sum;
}

template <class F>
__global__ void __launch_bounds__(kMaxTeam) search_in_teams(const __grid_constant__ Quantize job) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool has_block = index < job.blocks.count();
  const Position block = job.block_position(has_block ? index : 0);
  const Region region = job.region(block);
  const auto for_each_value = [&](const auto& body) {
    const auto& [first, shape] = region;
    for (int64_t i = threadIdx.x; i < shape.count(); i += blockDim.x) {
      const int64_t row = i < shape.columns ? 0 : i / shape.columns;
      const Position at = row_position(shape, row);
      body(reference::float_at(job.x, {first.batch + at.batch, first.row + at.row,
                                       first.column + i - row * shape.columns}));
    }
  };
  ptx::wait_and_launch_dependents();

  Extremes<Float32> extremes;
  for_each_value([&](float value) { extremes.include(bits_of(value)); });
  extremes.merge_team();
  const ScaleSearch<F> search(extremes.range(), job.policy,
                              job.encode.global_scale.at(region.first, 1.0F));
  const Scaling best = search.best([&](const Scaling& scaling) {
    uint64_t sum = 0;
    for_each_value([&](float value) { sum += search.squared_error(value, scaling); });
    return sum_over_team(sum);
  });
  if (has_block && threadIdx.x == 0) job.store(block, best);
}

}  // namespace

void search_scales(const Quantize& job, const Queue& queue) {
  const int team = power_of_two_for(ceil_div(job.block.count(), kValuesPerThread), kMaxTeam);
  const Grid grid = grid_of_teams(job.blocks.count(), team);
  visit_format(job.format, [&]<class F>(F) { launch<search_in_teams<F>>(grid, job, queue); });
}

}  // namespace tightbit::cuda
