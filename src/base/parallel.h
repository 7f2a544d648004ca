#pragma once

#include "base/bits.h"
#include "tightbit/context.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {

/// What lies between two tasks' own memory. A processor prefetches to the end of a page, and would
/// take lines from under the thread that writes them.
inline constexpr std::size_t kTaskGapBytes = 4096;

/// For work within a task.
class CallingThread final : public Executor {
 public:
  [[nodiscard]] int threads() const override { return 1; }
  void run(int count, Task task, const void* state) const override {
    for (int index = 0; index < count; ++index) task(state, index);
  }
};

/// Calls `body(task)` for each task below `count`. A single task runs on the calling thread,
/// which the op has put in an IeeeScope.
template <class Body>
void run_tasks(const Executor& executor, int count, const Body& body) {
  if (count == 1) {
    body(0);
  } else if (count > 1) {
    const auto call = [](const void* state, int task) {
      const detail::IeeeScope ieee;
      (*static_cast<const Body*>(state))(task);
    };
    // The executor may start its threads now, and they outlive this call.
    const detail::CallerModeScope caller;
    executor.run(count, call, &body);
  }
}

/// Elements of simple work that take about as long as waking a thread.
inline constexpr int64_t kElementsPerThread = 1 << 15;

/// Splits `count` items, each of about `item_elements` elements, into one range for each thread
/// that is worth waking, and calls `body(begin, end)`.
template <class Body>
void parallel_for(const Executor& executor, int64_t count, int64_t item_elements,
                  const Body& body) {
  const int64_t worthwhile = max_of<int64_t>(count * item_elements / kElementsPerThread, 1);
  const int64_t tasks = min_of(min_of<int64_t>(executor.threads(), worthwhile), count);
  run_tasks(executor, static_cast<int>(tasks),
            [&](int task) { body(count * task / tasks, count * (task + 1) / tasks); });
}

/// The same, but calls `body(index)` for each item.
template <class Body>
void parallel_for_each(const Executor& executor, int64_t count, int64_t item_elements,
                       const Body& body) {
  parallel_for(executor, count, item_elements, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

}  // namespace tightbit
