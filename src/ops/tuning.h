// Looking a product up in the table of measured choices.
#pragma once

#include <optional>

#include "ops/linear_call.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::ops {

detail::TuningSlot tuning_slot(const Matmul& product, const Backend& backend, const Queue& queue);

/// The entry of this product's slot. It was measured at another M, or came from a file, so the
/// caller must still check that it can run.
std::optional<Choice> find_tuning(const Matmul& product, const Backend& backend,
                                  const Queue& queue);

}  // namespace tightbit::ops
