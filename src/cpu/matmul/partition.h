// How a product is divided among tasks, whatever its weight's format. M, N and K are positive.
#pragma once

#include <atomic>

#include "backend/backend.h"
#include "cpu/matmul/limbs.h"

namespace tightbit::cpu {

/// The most columns, up to `columns` and dividing it, within which the operand has one block scale.
int columns_under_one_scale(const Operand& operand, int columns);

/// The channels of one group that the weight has.
struct ChannelGroup {
  ChannelGroup(const Matmul& product, int64_t index)
      : first(index * kGroupChannels),
        channels(static_cast<int>(min_of<int64_t>(kGroupChannels, product.n - first))),
        panels(ceil_div(channels, kPanelChannels)) {}

  int64_t first;
  int channels;
  int panels;
};

/// Some tokens by one group of channels, over the whole of K. One task does all of a work tile, so
/// no result depends on the number of threads.
struct WorkTile {
  int64_t first_token;
  int tokens;
  ChannelGroup group;
};

struct Partition {
  /// A row-major weight is packed this many columns at a time.
  static constexpr int kPackedColumns = 2048;

  Partition(const Matmul& product, const Kernels& kernels, bool expands, int work_tokens,
            int threads);
  /// The same, with K cut up as a family of microkernels wants it.
  Partition(const Partition& whole, int columns, int expanded_bytes);

  [[nodiscard]] WorkTile work(int64_t index) const {
    const int64_t first_token = index / groups * work_tokens;
    return {first_token, static_cast<int>(min_of<int64_t>(work_tokens, product.m - first_token)),
            ChannelGroup(product, interleaved_group(index % groups))};
  }

  /// Work tiles that run at the same time lie far apart, or they would contend for the
  /// output's lines.
  [[nodiscard]] int64_t interleaved_group(int64_t index) const {
    const int64_t part = index % tasks;
    return part * (groups / tasks) + min_of(part, groups % tasks) + index / tasks;
  }

  [[nodiscard]] int columns_in(int64_t chunk) const {
    return static_cast<int>(min_of<int64_t>(chunk_columns, product.k - chunk * chunk_columns));
  }

  /// Those of the chunk that starts at `column`.
  [[nodiscard]] std::span<const Outlier> outliers(int64_t column) const {
    return limb_token == nullptr ? std::span<const Outlier>() : limb_token->outliers(column);
  }

  /// A work tile's accumulators are [token][kGroupChannels]. Those of outliers are apart, as one
  /// more token: the limbs' accumulators can be larger than the true ones, and would round them
  /// more.
  [[nodiscard]] int accumulator_count() const {
    return (work_tokens + (limb_token != nullptr ? 1 : 0)) * kGroupChannels;
  }
  static constexpr int kOutlierAccumulators = kLimbs * kGroupChannels;

  /// Prefetches what `finish` first reads and writes.
  void prefetch_ending(const WorkTile& work) const;
  /// Writes a work tile's outputs from its accumulators, and leaves those at zero.
  void finish(const WorkTile& work, float* acc) const;

  const Matmul& product;
  const Kernels& kernels;
  /// Whether each chunk of weights is decoded once, into scratch, or by each micro-tile that reads
  /// it.
  bool expands;
  int work_tokens;
  int64_t groups;
  int64_t work_tiles;
  int tasks;
  /// K is taken in `chunks` of this many columns, each `chunk_bytes` of a panel.
  int chunk_columns = 0;
  int chunk_bytes = 0;
  int64_t chunks = 0;
  int expanded_panel_bytes = 0;
  /// From panel to panel, where a row-major weight is packed on the way.
  int64_t packed_stride;
  /// If set, `product` is that of its limbs.
  const LimbToken* limb_token = nullptr;
};

/// Each task starts with the work tile of its own number, and takes more as it becomes free. So a
/// thread that wakes late or has a slower core does fewer.
class WorkQueue {
 public:
  explicit WorkQueue(const Partition& partition) : next_(partition.tasks) {}

  int64_t take() { return next_.fetch_add(1, std::memory_order_relaxed); }

 private:
  alignas(kLineBytes) std::atomic<int64_t> next_;
};

/// Cuts a work tile's tokens into micro-tiles of nearly equal size.
struct TokenTiling {
  TokenTiling(int tokens, int most)
      : tiles(ceil_div(tokens, most)), smaller(tokens / tiles), larger_tiles(tokens % tiles) {}

  [[nodiscard]] int tokens(int tile) const { return smaller + (tile < larger_tiles ? 1 : 0); }

  int tiles;
  int smaller;
  int larger_tiles;
};

}  // namespace tightbit::cpu
