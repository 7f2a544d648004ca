// One grouped product, from its operands to its kernels.
#pragma once

#include "ops/linear_call.h"
#include "ops/validate.h"
#include "tightbit/experts.h"

namespace tightbit::ops {

/// [1, count] int32 or int64.
Indexes check_indexes(const Validator& check, const char* name, const View& vector);
void check_index_dtype(const Validator& check, const char* name, const View& view);

/// Checks what a stack needs beyond `check_linear`, and returns its shape.
Shape check_stack(const Validator& check, const char* name, const ExpertStack& stack);

/// Whether the host reads the groups, and gives each to the dense kernels.
bool runs_on_host(const Backend& backend);

class GroupedProduct {
 public:
  /// Takes a checked stack, and of `groups` what does not follow from that. No group is expected to
  /// have more than `group_rows` rows, but any may.
  GroupedProduct(const Validator& check, const View& x, const ExpertStack& stack,
                 const Groups& groups, const MutableView& out, int64_t group_rows,
                 const Queue& queue);

  /// Whether its kernel could as well fetch these rows by index.
  [[nodiscard]] bool can_gather() const;
  [[nodiscard]] bool can_activate(const Activation& activation) const;
  /// Has it write the activation of its outputs there, in place of those.
  void activate_into(const Activation& activation, const MutableView& out);
  /// For pairs that are not sorted.
  [[nodiscard]] bool can_combine() const;
  /// Has it write each token's weighted sum there, in place of its pairs' outputs.
  void combine_into(const View& weights, const MutableView& out);

  [[nodiscard]] std::size_t workspace_bytes() const;
  /// Takes its workspace from a copy of `arena`.
  void run(Arena arena) const;

 private:
  /// For a CPU thread: the most that any of its dense products needs.
  [[nodiscard]] std::size_t task_bytes() const;
  void run_on_host(Arena arena) const;

  LinearCall call_;
  const Backend& backend_;
  Queue queue_;
  /// The most rows in one dense product on a CPU.
  int64_t pass_rows_;
};

}  // namespace tightbit::ops
