// Looking a product up in the table of measured choices.
#pragma once

#include <optional>

#include "ops/linear_call.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::ops {

/// `untuned` is the kernel that the product gets by rule. A winner says nothing about a kernel that
/// it never raced, so products that differ in it share no slot, whatever makes them differ.
detail::TuningSlot tuning_slot(const Matmul& product, const MatmulKernel& untuned,
                               const Backend& backend, const Queue& queue);

/// The entry of this product's slot. It was measured at another M, or came from a file, so the
/// caller must still check that it can run.
std::optional<Choice> find_tuning(const Matmul& product, const MatmulKernel& untuned,
                                  const Backend& backend, const Queue& queue);

/// Grows with every change to the table.
uint64_t tuning_edition();

}  // namespace tightbit::ops
