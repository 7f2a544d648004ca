#pragma once

#include "backend/backend.h"

namespace tightbit::cpu {

void propagate_nans(const View& x, const MutableView& out, const Queue& queue);

}  // namespace tightbit::cpu
