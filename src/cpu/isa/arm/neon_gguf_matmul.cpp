// Products with GGUF's blocks, on NEON.
#include "cpu/isa/arm/neon.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/matmul/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kNeonInt8Gguf = integer_gguf_kernels<Neon>(GgufFormats{});
constinit const GgufArithmetic kNeonFp32Gguf = float_gguf_kernels<Fp32Dot<Neon>>(GgufFormats{});

}  // namespace tightbit::cpu
