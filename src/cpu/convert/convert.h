// Conversions, divided among threads. What the vector kernels do not take goes to the reference.
#pragma once

#include "backend/backend.h"

namespace tightbit::cpu {

void encode(const Encode& job, const Queue& queue);
void quantize(const Quantize& job, const Queue& queue);
void dequantize(const Dequantize& job, const Queue& queue);
void propagate_nans(const View& x, const MutableView& out, const Queue& queue);

}  // namespace tightbit::cpu
