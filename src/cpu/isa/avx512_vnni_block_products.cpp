// Products with GGUF's blocks, on both AVX-512 levels.
#include "cpu/isa/avx512_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/block_table.h"

namespace tightbit::cpu {
namespace {

struct Avx512Vnni : Avx512Base {};

}  // namespace

constinit const BlockArithmetic kAvx512VnniInt8Blocks =
    integer_block_kernels<Avx512Vnni>(GgufFormats{});
constinit const BlockArithmetic kAvx512VnniFp32Blocks =
    float_block_kernels<Fp32Dot<Avx512Vnni>>(GgufFormats{});

}  // namespace tightbit::cpu
