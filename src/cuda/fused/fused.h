#pragma once

#include "backend/fused.h"

namespace tightbit::cuda {

const FusedOps& fused_ops();

}  // namespace tightbit::cuda
