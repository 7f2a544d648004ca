#include "ops/slice_queue.h"

#include <numeric>
#include <utility>

#include "backend/cpu_tokens.h"

namespace tightbit::ops {
namespace {

/// A slice has about one in this many of a thread's share of the work that is left.
constexpr int64_t kSlicesPerShare = 2;

int64_t channels_in_a_step(const Matmul& product) {
  constexpr int64_t kFewestChannels = 128;
  int64_t multiple = std::lcm(kTableGroup, product.w.order.panel_rows);
  for (const int64_t rows : {product.w.block_scale.block_rows, product.w.row_scale.block_rows}) {
    if (rows != ScaleTable::kUndivided) multiple = std::lcm(multiple, min_of(rows, product.n));
  }
  return round_up(kFewestChannels, multiple);
}

int64_t count_passes(PassCursor cursor, int64_t rows) {
  cursor.seek(rows);
  return cursor.count();
}

}  // namespace

void PassCursor::seek(int64_t index) {
  while (index >= first_pass_ + passes_) {
    first_pass_ += std::exchange(passes_, 0);
    if (group_ + 1 == groups_.count) return;
    first_row_ += rows_;
    rows_ = groups_.ends.at(++group_) - first_row_;
    passes_ = ceil_div(rows_, pass_rows_);
  }
  pass_ = index - first_pass_;
}

SliceQueue::SliceQueue(const Matmul& product, int64_t pass_rows, int threads)
    : start_(product.groups, pass_rows),
      rows_(product.groups.ends.at(product.groups.count - 1)),
      channels_(product.n),
      step_channels_(channels_in_a_step(product)),
      pass_steps_(ceil_div(channels_, step_channels_)),
      passes_(count_passes(start_, rows_)),
      tasks_(static_cast<int>(min_of<int64_t>(threads, passes_ * pass_steps_))) {}

std::optional<Slice> SliceQueue::take(PassCursor& cursor) {
  for (int64_t step = next_step_.load(std::memory_order_relaxed); step < passes_ * pass_steps_;) {
    const int64_t pass = step / pass_steps_;
    const int64_t first = step % pass_steps_;
    cursor.seek(pass);
    const int64_t rows = cursor.end() - cursor.begin();
    const int64_t step_work = rows + cpu::kTokensPerRead;
    const int64_t work_left =
        (rows_ - cursor.begin() + (passes_ - pass) * cpu::kTokensPerRead) * pass_steps_ -
        first * step_work;
    const int64_t parts = tasks_ == 1 ? 1 : tasks_ * kSlicesPerShare;
    const int64_t steps = min_of(ceil_div(work_left, parts * step_work), pass_steps_ - first);
    if (next_step_.compare_exchange_weak(step, step + steps, std::memory_order_relaxed)) {
      const int64_t channel = first * step_channels_;
      return Slice{cursor.group(), cursor.begin(), rows, channel,
                   min_of(steps * step_channels_, channels_ - channel)};
    }
  }
  return std::nullopt;
}

}  // namespace tightbit::ops
