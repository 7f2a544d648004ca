#pragma once

#include <span>

#include "backend/backend.h"

namespace tightbit::cpu {

/// In order of preference.
std::span<const MatmulKernel* const> matmul_kernels();

}  // namespace tightbit::cpu
