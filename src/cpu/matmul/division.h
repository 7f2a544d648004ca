// How a product is divided among tasks, whatever its weight's format. M, N and K are positive.
#pragma once

#include <atomic>

#include "backend/backend.h"
#include "base/parallel.h"
#include "cpu/matmul/split.h"

namespace tightbit::cpu {

/// The most columns, up to `columns` and dividing it, within which the operand has one block scale.
int columns_under_one_scale(const Operand& operand, int columns);

/// The channels of one group that the weight has.
struct Group {
  Group(const Matmul& product, int64_t index)
      : first(index * kGroupChannels),
        channels(static_cast<int>(min_of<int64_t>(kGroupChannels, product.n - first))),
        panels(ceil_div(channels, kPanelChannels)) {}

  int64_t first;
  int channels;
  int panels;
};

/// One block of tokens by one group of channels, over the whole of K. One task does all of an
/// item, so no sum depends on the number of threads.
struct Item {
  int64_t first_token;
  int tokens;
  Group group;
};

struct Division {
  /// A row-major weight is packed this many columns at a time.
  static constexpr int kStagedColumns = 2048;

  Division(const Matmul& product, const Kernels& kernels, bool expands, int block_tokens,
           int threads);

  [[nodiscard]] Item item(int64_t index) const {
    const int64_t first_token = index / groups * block_tokens;
    return {first_token, static_cast<int>(min_of<int64_t>(block_tokens, product.m - first_token)),
            Group(product, group_in_turn(index % groups))};
  }

  /// Items that run at the same time lie far apart, or they would contend for the output's lines.
  [[nodiscard]] int64_t group_in_turn(int64_t turn) const {
    const int64_t part = turn % tasks;
    return part * (groups / tasks) + min_of(part, groups % tasks) + turn / tasks;
  }

  /// Those of the chunk that starts at `column`.
  [[nodiscard]] std::span<const Stray> strays(int64_t column) const {
    return split == nullptr ? std::span<const Stray>() : split->strays(column);
  }

  /// An item's sums are [token][kGroupChannels]. Those of strays are apart, as one more token: the
  /// digits' sums can be larger than the true ones, and would round them more.
  [[nodiscard]] int sum_count() const {
    return (block_tokens + (split != nullptr ? 1 : 0)) * kGroupChannels;
  }
  static constexpr int kStraySums = kDigits * kGroupChannels;

  /// Prefetches what `finish` first reads and writes.
  void prefetch_ending(const Item& item) const;
  /// Writes an item's outputs from its sums, and leaves those at zero.
  void finish(const Item& item, float* sums) const;

  const Matmul& product;
  const Kernels& kernels;
  /// Whether each chunk of weights is decoded once, into scratch, or by each tile that reads it.
  bool expands;
  int block_tokens;
  int64_t groups;
  int64_t items;
  int tasks;
  /// If set, `product` is that of its digits.
  const SplitToken* split = nullptr;
};

/// Each task starts with the item of its own number, and takes more as it becomes free. So a
/// thread that wakes late or has a slower core does fewer.
class UntakenItems {
 public:
  explicit UntakenItems(const Division& division) : next_(division.tasks) {}

  int64_t take() { return next_.fetch_add(1, std::memory_order_relaxed); }

 private:
  alignas(kLineBytes) std::atomic<int64_t> next_;
};

/// Cuts a block's tokens into tiles of nearly equal size.
struct Tiling {
  Tiling(int tokens, int most)
      : tiles(ceil_div(tokens, most)), smaller(tokens / tiles), larger_tiles(tokens % tiles) {}

  [[nodiscard]] int tokens(int tile) const { return smaller + (tile < larger_tiles ? 1 : 0); }

  int tiles;
  int smaller;
  int larger_tiles;
};

/// What constructing a Part takes from an arena, with the room that the arena needs to align it.
template <class Part, class AnyPlan>
std::size_t bytes_of(const AnyPlan& plan) {
  Arena counter;
  [[maybe_unused]] const Part part(plan, counter);
  return counter.required_bytes();
}

/// What lies before each task's own memory. A processor prefetches to the end of a page, and would
/// take lines from under the thread that writes them.
inline std::size_t gap_before_task(const Division& division) {
  constexpr std::size_t kPageBytes = 4096;
  return division.tasks > 1 ? kPageBytes : 0;
}

/// A plan is a Division that names two parts of scratch memory, `Shared` by all tasks and each
/// task's `Own`, and has overloads of `prepare_activations` and `multiply_items`.
template <class AnyPlan>
int64_t scratch_bytes_of(const AnyPlan& plan) {
  return static_cast<int64_t>(bytes_of<typename AnyPlan::Shared>(plan) +
                              plan.tasks *
                                  (gap_before_task(plan) + bytes_of<typename AnyPlan::Own>(plan)));
}

template <class AnyPlan>
void run(const AnyPlan& plan, std::byte* scratch, const Executor& executor) {
  const std::size_t shared_bytes = bytes_of<typename AnyPlan::Shared>(plan);
  const std::size_t task_bytes = bytes_of<typename AnyPlan::Own>(plan);
  const std::size_t gap = gap_before_task(plan);
  Arena shared({scratch, shared_bytes});
  const typename AnyPlan::Shared x(plan, shared);
  prepare_activations(plan, x, executor);
  UntakenItems untaken(plan);
  run_tasks(executor, plan.tasks, [&](int task) {
    Arena own({scratch + shared_bytes + task * (gap + task_bytes) + gap, task_bytes});
    multiply_items(plan, x, typename AnyPlan::Own(plan, own), task, untaken);
  });
}

}  // namespace tightbit::cpu
