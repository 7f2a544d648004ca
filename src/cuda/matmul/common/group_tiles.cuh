// The tiles of tokens of a grouped product. None spans two groups, so their number is known only on
// the device: a grid has the most that there can be, and each CTA finds its own.
#pragma once

#include "backend/matmul.h"
#include "cuda/matmul/common/fragments.cuh"

namespace tightbit::cuda {

struct GroupTile {
  /// `Groups::count` for the rows that are in no group.
  int group = 0;
  int first_token = 0;
  /// The end of the group. A tile that does not exist starts there.
  int end_token = 0;
};

inline int64_t most_group_tiles(const Matmul& product, int tokens) {
  return product.m / tokens + min_of<int64_t>(product.groups.count + 1, product.m);
}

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
              __shfl_sync(kAllLanes, end, owner)};
    }
    index -= __shfl_sync(kAllLanes, end_tile, kWarpSize - 1);
    done_tokens = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  return {};
}

}  // namespace tightbit::cuda
