// How a CPU's threads share a grouped product. A pass is a run of one group's rows, and a slice is
// a pass by some of its expert's channels.
//
// Slices go out in order, and shrink as in OpenMP's guided schedule. Each prepares its rows of x
// again, so the first are wide. The last are narrow, so that the threads end together.
#pragma once

#include <atomic>
#include <optional>

#include "backend/matmul.h"

namespace tightbit::ops {

struct Slice {
  int group;
  int64_t first_row;
  int64_t rows;
  /// Starts a panel of the packed weight, and a row of its blocks.
  int64_t first_channel;
  int64_t channels;
};

/// Walks through the passes. Those of one group have nearly equal lengths.
class PassCursor {
 public:
  PassCursor(const Groups& groups, int64_t pass_rows) : groups_(groups), pass_rows_(pass_rows) {}

  /// Stops at that pass, or at the end if there is none. It cannot go back.
  void seek(int64_t index);

  /// The number of passes, once it is at the end.
  [[nodiscard]] int64_t count() const { return first_pass_; }
  [[nodiscard]] int group() const { return group_; }
  [[nodiscard]] int64_t begin() const { return first_row_ + rows_ * pass_ / passes_; }
  [[nodiscard]] int64_t end() const { return first_row_ + rows_ * (pass_ + 1) / passes_; }

 private:
  const Groups& groups_;
  int64_t pass_rows_;
  int group_ = -1;
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
  int64_t first_pass_ = 0;
  int64_t passes_ = 0;
  int64_t pass_ = 0;
};

class SliceQueue {
 public:
  /// The product has channels, and its groups' ends are in order. It must outlive the queue.
  SliceQueue(const Matmul& product, int64_t pass_rows, int threads);

  /// The threads that there is work for.
  [[nodiscard]] int tasks() const { return tasks_; }
  /// Each thread needs one of its own.
  [[nodiscard]] PassCursor cursor() const { return start_; }
  std::optional<Slice> take(PassCursor& cursor);

 private:
  PassCursor start_;
  int64_t rows_;
  int64_t channels_;
  /// A slice is a whole number of steps, but for the weight's last channels.
  int64_t step_channels_;
  int64_t pass_steps_;
  int64_t passes_;
  int tasks_;
  std::atomic<int64_t> next_step_ = 0;
};

}  // namespace tightbit::ops
