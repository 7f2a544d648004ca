// Conversions of GGUF's blocks, divided among threads.
#pragma once

#include "backend/backend.h"

namespace tightbit::cpu {

void quantize_gguf(const Quantize& job, const Queue& queue);
void dequantize_gguf(const Dequantize& job, const Queue& queue);

}  // namespace tightbit::cpu
