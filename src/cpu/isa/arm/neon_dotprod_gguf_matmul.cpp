// Integer products with GGUF's blocks, on `sdot`.
#include "cpu/isa/arm/neon_dotprod.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/matmul/signed/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufArithmetic kNeonDotprodInt8Gguf =
    signed_gguf_kernels<NeonDotprod>(GgufFormats{});

}  // namespace tightbit::cpu
