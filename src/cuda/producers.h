#pragma once

#include "backend/producer.h"

namespace tightbit::cuda {

const Producers& producers();

}  // namespace tightbit::cuda
