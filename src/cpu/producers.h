#pragma once

#include "backend/producer.h"

namespace tightbit::cpu {

const Producers& producers();

}  // namespace tightbit::cpu
