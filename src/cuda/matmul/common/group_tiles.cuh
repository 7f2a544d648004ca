// How a CTA of a grouped product becomes one of a dense product: it finds its group, and makes a
// copy of the product in shared memory that has the group's weight, and ends with the group.
#pragma once

#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/common/groups.h"

namespace tightbit::cuda {

struct GroupTile {
  /// `Groups::count` for the rows that are in no group.
  int group = 0;
  int first_token = 0;
  /// The end of the group. A tile that does not exist starts there.
  int end_token = 0;
  /// Whether the group has other tiles.
  bool has_neighbours = false;
};

/// A whole warp calls this, and takes 32 groups at a time. It moves each end to between the one
/// before it and M, so no values can lead outside the operands.
TB_DEVICE GroupTile find_group_tile(const Matmul& product, int tokens, int index) {
  const Groups& groups = product.groups;
  const auto scan = [](int value, const auto& combine) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value = combine(before, value);
    }
    return value;
  };
  int done_tokens = 0;
  for (int first = 0; first <= groups.count; first += kWarpSize) {
    const int group = first + lane_index();
    const int64_t given = group < groups.count ? groups.ends.at(group) : product.m;
    const int end = scan(static_cast<int>(clamped<int64_t>(given, done_tokens, product.m)),
                         [](int a, int b) { return max(a, b); });
    const int previous = __shfl_up_sync(kAllLanes, end, 1);
    const int start = lane_index() == 0 ? done_tokens : previous;
    const int tiles = ceil_div(end - start, tokens);
    const int end_tile = scan(tiles, [](int a, int b) { return a + b; });
    if (const uint32_t lanes = __ballot_sync(kAllLanes, index < end_tile); lanes != 0) {
      const int owner = __ffs(lanes) - 1;
      const int within = index - __shfl_sync(kAllLanes, end_tile - tiles, owner);
      return {first + owner, __shfl_sync(kAllLanes, start, owner) + within * tokens,
              __shfl_sync(kAllLanes, end, owner), __shfl_sync(kAllLanes, tiles, owner) > 1};
    }
    index -= __shfl_sync(kAllLanes, end_tile, kWarpSize - 1);
    done_tokens = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  return {};
}

TB_DEVICE GroupTile tile_of_pair(const Matmul& product, int pair) {
  const Routing& routing = product.groups.unsorted;
  const int expert = __shfl_sync(kAllLanes, routing.expert_of(pair), 0);
  const int token = pair / (routing.pairs / static_cast<int>(product.m));
  return {expert, token, token + 1};
}

__device__ __noinline__ inline void clear_outputs(const Matmul& product, Tile tile) {
  const Output& out = product.out;
  for (int i = threadIdx.x; i < tile.tokens * tile.channels; i += blockDim.x) {
    const int64_t token = tile.first_token + i / tile.channels;
    const int64_t channel = tile.first_channel + i % tile.channels;
    if (token < product.m && channel < product.n)
      store_float(out.data, out.dtype, token * out.stride + channel, 0.0F);
  }
}

/// A CTA's work in a grouped product.
struct GroupWork : WorkTile {
  GroupTile of_group;

  /// The tokens that it has. If none, it has nothing more to do, and neither has its cluster.
  [[nodiscard]] TB_DEVICE int rows() const {
    return min(of_group.end_token - of_group.first_token, tile.tokens);
  }
};

/// The whole CTA calls this first, and it fills `own`. Where the groups are ready, it may return
/// before the primary grid has ended.
TB_DEVICE GroupWork start_group(const Matmul& product, const TileScheduler& scheduler, int tokens,
                                int channels, Matmul& own) {
  const Groups& groups = product.groups;
  static_assert(sizeof(Matmul) % sizeof(uint64_t) == 0);
  for (int i = threadIdx.x * sizeof(uint64_t); i < sizeof(Matmul);
       i += blockDim.x * sizeof(uint64_t)) {
    memcpy(
        __builtin_assume_aligned(reinterpret_cast<uint8_t*>(&own) + i, sizeof(uint64_t)),
        __builtin_assume_aligned(reinterpret_cast<const uint8_t*>(&product) + i, sizeof(uint64_t)),
        sizeof(uint64_t));
  }
  GroupWork work{scheduler.work(1, 1, blockIdx.x)};
  const int token_tile = work.tile.first_token;
  const int channel_tile = work.tile.first_channel;
  const int first_channel =
      gated_tiles(groups) == 1
          ? channel_tile * channels
          : channel_tile / 2 * channels + channel_tile % 2 * static_cast<int>(product.n / 2);
  __syncthreads();

  if (!groups.is_ready) ptx::wait_for_primary_grid();
  const bool is_sorted = groups.unsorted.pairs == 0;
  GroupTile& found = work.of_group;
  found =
      is_sorted ? find_group_tile(product, tokens, token_tile) : tile_of_pair(product, token_tile);
  work.tile = {found.first_token, first_channel, tokens, channels};
  if (work.rows() == 0 || found.group == groups.count) {
    // The next grid takes the end of this one for the end of all before it.
    ptx::wait_for_primary_grid();
    if (work.rows() > 0 && groups.clears_rest) clear_outputs(product, work.tile);
    found = {};
    return work;
  }
  if (threadIdx.x == 0) {
    groups.select(found.group, own.w, own.bias);
    own.m = found.end_token;
    if (!is_sorted) {
      const int64_t row_bytes = product.out.stride * (product.out.dtype == DType::float32 ? 4 : 2);
      own.out.data =
          static_cast<uint8_t*>(product.out.data) + (token_tile - found.first_token) * row_bytes;
    }
  }
  __syncthreads();
  return work;
}

}  // namespace tightbit::cuda
