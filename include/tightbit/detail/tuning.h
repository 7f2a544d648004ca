// The process's table of measured choices for `linear`. Not public: it may change.
//
// Only the functions here read the table, so the public `linear` and its workspace size stay pure.
// All of them may be called from any thread.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "tightbit/detail/extras.h"

namespace tightbit::detail {

/// The calls that share one entry of the table.
struct TuningSlot {
  /// The device's name, its instruction set, and its threads or multiprocessors.
  std::string device;
  /// The operands but for M, and the kernel that they get untuned.
  std::string product;
  /// M, rounded up to a power of two.
  int64_t bucket = 0;
};

/// Takes a kernel and a configuration as `explain` names them. An empty kernel empties the slot.
/// A call ignores an entry that it cannot run.
void set_tuning(const TuningSlot& slot, const std::string& kernel,
                const std::string& configuration);
void clear_tuning();

struct LinearTuning {
  TuningSlot slot;
  /// The index into `linear_choices` that the table gives this call, if any.
  std::optional<int> choice;
};

LinearTuning linear_tuning(const LinearArguments& arguments, const Context& context);

/// Returns uninitialised memory of that size, which outlives the call's work.
using WorkspaceSource = std::function<std::span<std::byte>(std::size_t bytes)>;

/// `linear` under the table. It chooses once and then asks for its workspace, so that the two agree
/// even if another thread tunes meanwhile.
void tuned_linear(const LinearArguments& arguments, const LinearExtras& extras, Context context,
                  const WorkspaceSource& workspace);

}  // namespace tightbit::detail
