// Not public: it may change.
#pragma once

#include "tightbit/decoder.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::detail {

/// `fused_linear`, whose products run under the tuning table. It asks `of_steps` once at most.
/// `of_product` is asked for each product, and may give the same memory again.
void tuned_fused_linear(const FusedLinearArguments& arguments, const Context& context,
                        const WorkspaceSource& of_steps, const WorkspaceSource& of_product);

/// The whole of an attention, from its parts over some of the keys each.
struct MergeArguments {
  View parts;  ///< [parts, rows, head size] floats
  /// [parts, rows] float32: the log-sum-exp of each part's scores. As FlashAttention gives it, it
  /// is infinite for a part with no keys, whose values must be finite.
  View log_sums;
  /// [1, heads] floats, or without data: for each row in turn, one more score that has no value.
  View sinks;
  MutableView out;  ///< [rows, head size], of the dtype of `parts`
};

void merge_attention(const MergeArguments& arguments, const Context& context);

}  // namespace tightbit::detail
