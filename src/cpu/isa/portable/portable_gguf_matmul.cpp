// Products with GGUF's blocks, on any processor.
#include "cpu/isa/portable/portable.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/matmul/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kPortableInt8Gguf = integer_gguf_kernels<Portable>(GgufFormats{});
constinit const GgufArithmetic kPortableFp32Gguf =
    float_gguf_kernels<Fp32Dot<Portable>>(GgufFormats{});

}  // namespace tightbit::cpu
