// Integer products with GGUF's blocks, on `sdot` and `smmla`.
#include "cpu/isa/arm/neon_i8mm.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/matmul/signed/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kNeonI8mmInt8Gguf = signed_gguf_kernels<NeonI8mm>(GgufFormats{});

}  // namespace tightbit::cpu
