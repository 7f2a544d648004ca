// Quantization under scales that are chosen from the values.
//
// A block that fits in the registers of one thread block is read once: a team of threads loads it,
// agrees on its range, and encodes it. A larger one is read twice: to measure it, in parts, and
// then to encode it.
#include "cuda/convert/codec.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

constexpr int kTeamChunks = 4;
constexpr int kMaxTeam = 1024;
/// Teams of a warp or less share a thread block of this size.
constexpr int kSmallTeamsThreads = 128;
/// Enough thread blocks to keep any GPU's memory busy.
constexpr int64_t kMeasuringBlocks = 1024;

/// A running Range, kept in the bits of the input type: for 16-bit floats, two to a word.
template <class Float>
struct Extremes {
  uint32_t lowest = 0;
  uint32_t highest = 0;

  TB_DEVICE void include(const FloatChunk<Float>& chunk) {
#pragma unroll
    for (const uint32_t word : chunk.words) ptx::extend_range<Float>(lowest, highest, word, word);
  }

  /// Over each group of `lanes` neighbours, a power of two.
  TB_DEVICE void merge_lanes(int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      ptx::extend_range<Float>(lowest, highest, __shfl_xor_sync(kAllLanes, lowest, distance),
                               __shfl_xor_sync(kAllLanes, highest, distance));
    }
  }

  /// Over the whole thread block.
  TB_DEVICE void merge_block() {
    __shared__ uint2 of_warp[kMaxTeam / kWarpSize];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    const unsigned lane = thread % kWarpSize;
    merge_lanes(kWarpSize);
    if (lane == 0) of_warp[thread / kWarpSize] = {lowest, highest};
    __syncthreads();
    if (lane < blockDim.x * blockDim.y / kWarpSize) {
      lowest = of_warp[lane].x;
      highest = of_warp[lane].y;
    }
    merge_lanes(kWarpSize);
  }

  [[nodiscard]] TB_DEVICE Range range() const {
    if constexpr (std::is_same_v<Float, Float32>) {
      return {float_of(lowest), float_of(highest)};
    } else {
      uint32_t low = lowest;
      uint32_t high = highest;
      ptx::extend_range<Float>(low, high, lowest >> 16, highest >> 16);
      return {ptx::widen_pair<Float>(low).x, ptx::widen_pair<Float>(high).x};
    }
  }
};

TB_DEVICE Scaling scaling_for(const Quantize& job, const Range& range) {
  return visit_format(job.format, [&]<class F>(F) { return choose_scaling<F>(range, job.policy); });
}

struct TeamParams {
  Quantize job;
  Encoder encoder;
  int row_chunks;
};

/// threadIdx.y is the team and threadIdx.x its member. A team of more than a warp is alone.
template <class Float>
__global__ void __launch_bounds__(kMaxTeam)
    quantize_in_teams(const __grid_constant__ TeamParams p) {
  using Floats = FloatChunk<Float>;
  using Stored = typename Floats::Element;
  const Quantize& job = p.job;
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool has_block = index < job.blocks.count();
  const Position block = job.block_position(has_block ? index : 0);
  const Region region = job.region(block);
  const int rows = has_block && region.shape.batch > 0 ? static_cast<int>(region.shape.rows) : 0;
  const int columns = static_cast<int>(region.shape.columns);

  struct Piece {
    int row;
    int column;
    int length;
  };
  const auto piece = [&](int i) {
    const unsigned chunk = i * blockDim.x + threadIdx.x;
    const int row = job.block.rows == 1 ? 0 : chunk / p.row_chunks;
    const int column = (chunk - row * p.row_chunks) * kChunk;
    return Piece{row, column, row < rows ? min(columns - column, kChunk) : 0};
  };

  const Stored* x = element<Stored>(job.x, region.first);
  ptx::wait_for_predecessor();
  Floats chunks[kTeamChunks];
#pragma unroll
  for (int i = 0; i < kTeamChunks; ++i) {
    const auto [row, column, length] = piece(i);
    chunks[i] =
        Floats::load(x + offset_of(job.x.strides, {0, row, column}), job.x.strides.column, length);
  }

  Extremes<Float> extremes;
#pragma unroll
  for (const Floats& chunk : chunks) extremes.include(chunk);
  if (blockDim.x > kWarpSize) {
    extremes.merge_block();
  } else {
    extremes.merge_lanes(blockDim.x);
  }
  const Range range = extremes.range();
  const Scaling scaling = scaling_for(job, range);
  if (has_block && threadIdx.x == 0) job.store(block, scaling);

  const Divider divider(scaling.scale, max_of(range.highest, -range.lowest));
  uint8_t* codes = element<uint8_t>(job.codes, region.first);
#pragma unroll
  for (int i = 0; i < kTeamChunks; ++i) {
    const auto [row, column, length] = piece(i);
    float values[kChunk];
    widen<Float>(chunks[i], values);
    divider.divide(values);
    p.encoder.encode(values, scaling.zero_point)
        .store(codes + offset_of(job.codes.strides, {0, row, column}), job.codes.strides.column,
               length);
  }
}

struct PartParams {
  Quantize job;
  /// Over one full block.
  Walk walk;
  int parts;
  /// [block][part]
  Range* ranges;
};

template <class Float>
__global__ void __launch_bounds__(Walk::kThreads)
    measure_parts(const __grid_constant__ PartParams p) {
  const Region region = p.job.region(p.job.block_position(blockIdx.x / p.parts));
  View x = p.job.x;
  x.data = element<typename Float::Storage>(x, region.first);
  x.shape = region.shape;
  ptx::wait_for_predecessor();

  Extremes<Float> extremes;
  const int64_t tiles = p.walk.tiles();
  for (int64_t tile = blockIdx.x % p.parts; tile < tiles; tile += p.parts) {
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
  if (threadIdx.x == 0 && threadIdx.y == 0) p.ranges[blockIdx.x] = extremes.range();
}

/// One thread block for each block of values, and one thread for each part.
__global__ void __launch_bounds__(kMaxTeam) scale_from_parts(const __grid_constant__ PartParams p) {
  ptx::wait_for_predecessor();
  Extremes<Float32> extremes;
  if (threadIdx.x < p.parts) {
    const Range part = p.ranges[int64_t{blockIdx.x} * p.parts + threadIdx.x];
    extremes = {bits_of(part.lowest), bits_of(part.highest)};
  }
  extremes.merge_block();
  if (threadIdx.x == 0) {
    p.job.store(p.job.block_position(blockIdx.x), scaling_for(p.job, extremes.range()));
  }
}

int64_t team_size(const Shape& block) {
  return ceil_div(block.batch * block.rows * ceil_div(block.columns, kChunk), kTeamChunks);
}

bool fits_a_team(const Shape& block) {
  return block.count() == 0 || (block.batch == 1 && team_size(block) <= kMaxTeam);
}

int parts_for(const Quantize& job) {
  static_assert(kMeasuringBlocks <= kMaxTeam);
  return static_cast<int>(
      min_of(ceil_div(kMeasuringBlocks, job.blocks.count()), Walk(job.block).tiles()));
}

void quantize_once(const Quantize& job, const Queue& queue) {
  const int64_t needed = team_size(job.block);
  const int team = needed > kWarpSize ? static_cast<int>(round_up(needed, kWarpSize))
                                      : power_of_two_for(needed, kWarpSize);
  const int teams = team > kWarpSize ? 1 : kSmallTeamsThreads / team;
  const Grid grid{ceil_div(job.blocks.count(), teams), dim3(team, teams)};
  const int row_chunks = needed == 0 ? 1 : static_cast<int>(ceil_div(job.block.columns, kChunk));
  const TeamParams params{job, Encoder(job.format, queue.target), row_chunks};
  visit_float(job.x.dtype,
              [&]<class Float>(Float) { launch<quantize_in_teams<Float>>(grid, params, queue); });
}

void quantize_twice(const Quantize& job, Range* ranges, const Queue& queue) {
  const PartParams params{job, Walk(job.block), parts_for(job), ranges};
  const Grid grid{job.blocks.count() * params.parts, params.walk.grid().threads};
  visit_float(job.x.dtype,
              [&]<class Float>(Float) { launch<measure_parts<Float>>(grid, params, queue); });
  launch<scale_from_parts>({job.blocks.count(), round_up(params.parts, kWarpSize)}, params, queue);
  encode(job.encode, queue);
}

}  // namespace

int64_t quantize_scratch_bytes(const Quantize& job) {
  if (job.blocks.count() == 0 || fits_a_team(job.block)) return 0;
  return job.blocks.count() * parts_for(job) * int64_t{sizeof(Range)};
}

void quantize(const Quantize& job, std::byte* scratch, const Queue& queue) {
  if (fits_a_team(job.block)) return quantize_once(job, queue);
  quantize_twice(job, reinterpret_cast<Range*>(scratch), queue);
}

}  // namespace tightbit::cuda
