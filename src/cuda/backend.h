#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

/// Asking for it does not start the CUDA driver.
const Backend& backend();

}  // namespace tightbit::cuda
