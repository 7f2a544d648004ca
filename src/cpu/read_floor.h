#pragma once

#include <span>

#include "base/parallel.h"

namespace tightbit::cpu {

/// See detail::read_floor.
void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums,
                const Executor& executor);

}  // namespace tightbit::cpu
