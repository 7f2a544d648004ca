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

/// A warp's walk over the groups, 32 at a time. It moves each end to between the one before it and
/// the last row, so no values can lead outside the operands.
class GroupScan {
 public:
  /// A group, and the place among its tiles of the one that was sought.
  struct Found {
    int lane;
    int start;
    int end;
    int tiles;
    int within;
  };

  TB_DEVICE explicit GroupScan(int rows) : rows_(rows) {}

  /// Moves on to the groups that end there, one for each lane, in tiles of so many `tokens`.
  TB_DEVICE void next(int64_t given_end, int tokens) {
    const int done = end();
    end_ = scan(static_cast<int>(clamped<int64_t>(given_end, done, rows_)),
                [](int a, int b) { return max(a, b); });
    const int previous = __shfl_up_sync(kAllLanes, end_, 1);
    start_ = lane_index() == 0 ? done : previous;
    tiles_ = ceil_div(end_ - start_, tokens);
    end_tile_ = scan(tiles_, [](int a, int b) { return a + b; });
  }

  /// Leaves these groups no tiles, but for those with more than `rows` rows, or for the others.
  TB_DEVICE void keep(bool larger, int rows) {
    if ((end_ - start_ > rows) != larger) tiles_ = 0;
    end_tile_ = scan(tiles_, [](int a, int b) { return a + b; });
  }

  /// Of these 32 groups.
  [[nodiscard]] TB_DEVICE int tiles() const { return of_lane(end_tile_, kWarpSize - 1); }
  [[nodiscard]] TB_DEVICE int end() const { return of_lane(end_, kWarpSize - 1); }

  [[nodiscard]] TB_DEVICE Found find(int tile) const {
    const int lane = __ffs(__ballot_sync(kAllLanes, tile < end_tile_)) - 1;
    return {lane, of_lane(start_, lane), of_lane(end_, lane), of_lane(tiles_, lane),
            tile - of_lane(end_tile_ - tiles_, lane)};
  }

 private:
  TB_DEVICE static int of_lane(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

  template <class Combine>
  TB_DEVICE static int scan(int value, const Combine& combine) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value = combine(before, value);
    }
    return value;
  }

  int rows_;
  int start_ = 0;
  int end_ = 0;
  int tiles_ = 0;
  int end_tile_ = 0;
};

/// For a whole warp.
TB_DEVICE GroupTile find_group_tile(const Matmul& product, int tokens, int index) {
  const Groups& groups = product.groups;
  GroupScan scan(static_cast<int>(product.m));
  for (int first = 0; first <= groups.count; first += kWarpSize) {
    const int group = first + lane_index();
    scan.next(group < groups.count ? groups.ends.at(group) : product.m, tokens);
    if (index < scan.tiles()) {
      const GroupScan::Found found = scan.find(index);
      return {first + found.lane, found.start + found.within * tokens, found.end, found.tiles > 1};
    }
    index -= scan.tiles();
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
  /// Its number, if the pairs are not sorted.
  int pair = 0;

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
  const int together = cluster_tiles(groups);
  const int place = channel_tile % together;
  const int first_channel = channel_tile / together * channels +
                            (gated_tiles(groups) - 1) * place * static_cast<int>(product.n / 2);
  work.pair = groups.weights.apply ? token_tile * together + place : token_tile;
  __syncthreads();

  if (!groups.is_ready) ptx::wait_for_primary_grid();
  const bool is_sorted = groups.unsorted.pairs == 0;
  GroupTile& found = work.of_group;
  found =
      is_sorted ? find_group_tile(product, tokens, token_tile) : tile_of_pair(product, work.pair);
  work.tile = {found.first_token, first_channel, tokens, channels};
  // A pair with no expert still has its part in the token's sum.
  if (groups.weights.apply && found.group == groups.count) {
    found.group = 0;
    work.k_tiles.count = 0;
  }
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
