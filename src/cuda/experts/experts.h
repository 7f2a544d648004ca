#pragma once

#include "backend/experts.h"

namespace tightbit::cuda {

const ExpertOps& expert_ops();

}  // namespace tightbit::cuda
