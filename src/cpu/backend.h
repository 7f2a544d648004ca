#pragma once

#include "backend/backend.h"

namespace tightbit::cpu {

const Backend& backend();

}  // namespace tightbit::cpu
