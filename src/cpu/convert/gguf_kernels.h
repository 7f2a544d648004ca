// The inner loops that encode and dequantize GGUF's blocks, as a table with one copy for each
// vector width. They take blocks that lie end to end, at any address.
#pragma once

#include "cpu/kernels.h"

namespace tightbit::cpu {

struct GgufConversion {
  using Encoder = void (*)(const void* x, DType dtype, int64_t blocks, uint8_t* out);

  /// Under ScaleRule::absmax, and under ScaleRule::mse.
  Encoder encode = nullptr;
  Encoder encode_by_search = nullptr;
  /// Null for a format whose codes lie in a way that the kernel does not know.
  void (*dequantize)(const uint8_t* bytes, int64_t blocks, float global_scale, DType dtype,
                     void* out) = nullptr;
};

struct GgufConversions {
  GgufConversion formats[kFormatCount];
};

}  // namespace tightbit::cpu
