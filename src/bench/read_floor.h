// The benchmarks' floor: how fast plain code reads memory. See detail::read_floor.
#pragma once

#include "backend/backend.h"

namespace tightbit::cuda {

void read_floor(std::span<const uint8_t> bytes, std::span<uint32_t> checksums, const Queue& queue);

}  // namespace tightbit::cuda
