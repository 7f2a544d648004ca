// The GPU kernels' walk over the output is plain arithmetic, so it is tested on any machine.
#include "cuda/matmul/common/tile_scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <vector>

namespace tightbit::cuda {
namespace {

TEST(FastDivisor, IsExactAroundEveryMultipleAndAtTheLargestDividend) {
  constexpr uint32_t kLargest = (1U << 31) - 1;
  for (const uint32_t divisor : {1U, 2U, 3U, 7U, 12U, 641U, 65'537U, (1U << 30) + 1, kLargest}) {
    const FastDivisor fast(divisor);
    for (const uint32_t multiple : {divisor, kLargest / divisor * divisor, kLargest}) {
      EXPECT_EQ(fast.divide(multiple), multiple / divisor);
      EXPECT_EQ(fast.divide(multiple - 1), (multiple - 1) / divisor);
    }
  }
  EXPECT_EQ(FastDivisor(int64_t{1} << 40).divide(kLargest), 0);
}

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

TEST(TileScheduler, StreamKCoversEachKTileOnceInEqualShares) {
  constexpr int kKTiles = 9;
  for (const int64_t n : {128, 640, 1280, 1408, 4000}) {
    for (const int cluster : {1, 2}) {
      const TileScheduler scheduler(
          {.m = 100, .n = n, .k = 1100},
          {.tokens = 112, .channels = 128, .cluster = cluster, .stream_k = 1},
          {.tokens_are_rows = false}, {.processors = 10});
      std::map<uint32_t, int> next_k_tile;
      std::map<uint32_t, std::vector<int>> owners;
      for (int owner = 0; owner < scheduler.ctas() / cluster; ++owner) {
        int length = 0;
        std::map<bool, int> parts;
        scheduler.for_each_work(112, 128, owner, 0, [&](const WorkTile& work) {
          EXPECT_EQ(work.k_tiles.first, next_k_tile[work.index]);
          next_k_tile[work.index] = work.k_tiles.end();
          owners[work.index].push_back(owner);
          length += work.k_tiles.count;
          if (scheduler.is_whole(work)) return;
          EXPECT_EQ(++parts[work.k_tiles.first == 0], 1);
          const TileParts all = scheduler.parts(work);
          EXPECT_EQ(all.first_cluster, owners[work.index].front());
          EXPECT_EQ(all.count == std::ssize(owners[work.index]), work.k_tiles.end() == kKTiles);
        });
        EXPECT_LE(length, ceil_div(scheduler.tiles() * kKTiles, 10 / cluster));
      }
      EXPECT_EQ(std::ssize(next_k_tile), scheduler.tiles());
      for (const auto& [index, end] : next_k_tile) EXPECT_EQ(end, kKTiles);
    }
  }
}

}  // namespace
}  // namespace tightbit::cuda
