#pragma once

#include "backend/fused.h"

namespace tightbit::cpu {

const FusedOps& fused_ops();

}  // namespace tightbit::cpu
