#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

void encode_panel(const Panel& job, const Queue& queue);

}  // namespace tightbit::cuda
