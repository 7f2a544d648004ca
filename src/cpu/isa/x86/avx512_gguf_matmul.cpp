// Products with GGUF's blocks, on BF16 dot products.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx512.h"
#include "cpu/simd/matmul/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kAvx512Bf16Gguf = float_gguf_kernels<Bf16Dot<Avx512>>(GgufFormats{});

}  // namespace tightbit::cpu
