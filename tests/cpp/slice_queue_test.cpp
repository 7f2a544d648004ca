#include "ops/slice_queue.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace tightbit::ops {
namespace {

constexpr int64_t kPassRows = 512;

/// Reading the weight costs as much as four rows.
int64_t work_of(int64_t rows, int64_t channels) { return (rows + 4) * channels; }

/// Each thread's slices, if the one that has had the least work always takes the next.
std::vector<std::vector<Slice>> share_out(std::vector<int32_t> sizes, int64_t channels,
                                          int threads) {
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  Matmul product;
  product.n = channels;
  product.groups.count = static_cast<int>(sizes.size());
  product.groups.ends = {sizes.data(), DType::int32, 1};
  SliceQueue queue(product, kPassRows, threads);
  std::vector cursors(threads, queue.cursor());
  std::vector<std::vector<Slice>> taken(threads);
  for (std::vector<int64_t> work(threads);;) {
    const auto thread = std::ranges::min_element(work) - work.begin();
    const std::optional<Slice> slice = queue.take(cursors[thread]);
    if (!slice) return taken;
    taken[thread].push_back(*slice);
    work[thread] += work_of(slice->rows, slice->channels);
  }
}

TEST(SliceQueue, EachOutputIsInOneSliceOfItsOwnGroup) {
  for (const std::vector<int32_t>& sizes :
       {std::vector{0, 0}, std::vector{1}, std::vector{0, 1, 0, 0, 1100, 7, 512, 0}}) {
    for (const int64_t channels : {1, 128, 1100}) {
      std::vector<int> expected;
      for (int group = 0; group < std::ssize(sizes); ++group)
        expected.insert(expected.end(), sizes[group] * channels, group);
      for (const int threads : {1, 2, 7, 64}) {
        std::vector<int> owners(expected.size(), -1);
        for (const std::vector<Slice>& slices : share_out(sizes, channels, threads)) {
          for (const Slice& slice : slices) {
            ASSERT_LE(slice.rows, kPassRows);
            for (int64_t i = 0; i < slice.rows * slice.channels; ++i) {
              int& owner = owners.at((slice.first_row + i / slice.channels) * channels +
                                     slice.first_channel + i % slice.channels);
              ASSERT_EQ(owner, -1);
              owner = slice.group;
            }
          }
        }
        EXPECT_EQ(owners, expected) << channels << " channels on " << threads << " threads";
      }
    }
  }
}

TEST(SliceQueue, ThreadsEndWithinOneNarrowestSliceOfEachOther) {
  for (const std::vector<int32_t>& sizes :
       {std::vector(8, 1), std::vector{500, 1, 1, 1, 1, 1, 1, 1}, std::vector{1, 1, 1, 500}}) {
    for (const int threads : {2, 3, 8}) {
      std::vector<int64_t> work;
      for (const std::vector<Slice>& slices : share_out(sizes, 4096, threads)) {
        int64_t& own = work.emplace_back();
        for (const Slice& slice : slices) own += work_of(slice.rows, slice.channels);
      }
      const auto [least, most] = std::ranges::minmax(work);
      EXPECT_LE(most - least, work_of(std::ranges::max(sizes), 128)) << threads << " threads";
    }
  }
}

TEST(SliceQueue, OneThreadTakesWholePasses) {
  EXPECT_EQ(share_out({3, 0, 2 * kPassRows}, 4096, 1)[0].size(), 3);
}

}  // namespace
}  // namespace tightbit::ops
