// Not public: it may change.
#pragma once

#include "tightbit/decoder.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::detail {

/// `fused_linear`, whose products run under the tuning table. It asks `of_steps` once at most.
/// `of_product` is asked for each product, and may give the same memory again.
void tuned_fused_linear(const FusedLinearArguments& arguments, const Context& context,
                        const WorkspaceSource& of_steps, const WorkspaceSource& of_product);

}  // namespace tightbit::detail
