// Products with GGUF's blocks, on AVX2.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx2.h"
#include "cpu/simd/matmul/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kAvx2Int8Gguf = integer_gguf_kernels<Avx2>(GgufFormats{});
constinit const GgufArithmetic kAvx2Fp32Gguf = float_gguf_kernels<Fp32Dot<Avx2>>(GgufFormats{});

}  // namespace tightbit::cpu
