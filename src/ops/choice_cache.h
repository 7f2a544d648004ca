// The choices that this thread has made. A search of a kernel's configurations, or of the tuning
// table, takes about as long as a launch, and a model asks the same few questions at every step.
#pragma once

#include <optional>

#include "ops/linear_call.h"

namespace tightbit::ops {

/// Where this thread keeps its choice for calls like this one, whose arguments have been checked.
/// It is empty at first and after any change to the tuning table, and lasts until the next lookup.
std::optional<Choice>& cached_choice(const LinearArguments& arguments,
                                     const detail::LinearExtras& extras, const Queue& queue);

}  // namespace tightbit::ops
