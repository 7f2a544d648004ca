// Products with GGUF's blocks, on both AVX-512 targets.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx512_vnni.h"
#include "cpu/simd/matmul/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kAvx512VnniInt8Gguf =
    integer_gguf_kernels<Avx512Vnni>(GgufFormats{});
constinit const GgufArithmetic kAvx512VnniFp32Gguf =
    float_gguf_kernels<Fp32Dot<Avx512Vnni>>(GgufFormats{});

}  // namespace tightbit::cpu
