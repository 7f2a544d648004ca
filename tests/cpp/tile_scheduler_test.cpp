// The GPU kernels' walk over the output is plain arithmetic, so it is tested on any machine.
#include "cuda/matmul/common/tile_scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <set>

namespace tightbit::cuda {
namespace {

TEST(TileScheduler, SplitKCoversEachKTileOfEachOutputTileOnce) {
  for (const int split_k : {1, 2, 3, 8}) {
    const TileScheduler scheduler({.m = 40, .n = 130, .k = 1100}, {16, 64, split_k});
    std::map<std::pair<int, int>, int> next_k_tile;
    for (uint32_t cta = 0; cta < scheduler.ctas(); ++cta) {
      const WorkTile work = scheduler.work(16, 64, cta);
      EXPECT_EQ(work.index * split_k + work.split, cta);
      int& next = next_k_tile[{work.tile.first_token, work.tile.first_channel}];
      EXPECT_EQ(work.k_tiles.first, next);
      next = work.k_tiles.end();
    }
    EXPECT_EQ(next_k_tile.size(), 3 * 3);
    for (const auto& [corner, end] : next_k_tile) EXPECT_EQ(end, 9);
  }
}

TEST(TileScheduler, BandsAndClustersCoverEveryTileAndStayInsideTheTokens) {
  for (const bool tokens_are_rows : {false, true}) {
    for (const int cluster : {1, 2}) {
      const TileScheduler scheduler({.m = 1100, .n = 1400, .k = 128},
                                    {.tokens = 128, .channels = 128, .cluster = cluster},
                                    {tokens_are_rows, 512, /*shifts_last_tile=*/true});
      EXPECT_FALSE(scheduler.has_one_band());
      std::set<std::pair<int, int>> corners;
      for (uint32_t cta = 0; cta < scheduler.ctas(); ++cta) {
        const Tile tile = scheduler.tile(128, 128, cta / cluster, cta % cluster);
        EXPECT_LE(tile.first_token + tile.tokens, 1100);
        if (tile.first_channel < 1400) corners.emplace(tile.first_token, tile.first_channel);
      }
      EXPECT_EQ(corners.size(), 9 * 11);
    }
  }
}

}  // namespace
}  // namespace tightbit::cuda
