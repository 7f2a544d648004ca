// Products with GGUF's blocks, on BF16 dot products.
#include "cpu/isa/avx512_bf16_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/block_table.h"

namespace tightbit::cpu {
namespace {

struct Avx512 : Avx512Bf16Base {};

}  // namespace

constinit const BlockArithmetic kAvx512Bf16Blocks =
    float_block_kernels<Bf16Dot<Avx512>>(GgufFormats{});

}  // namespace tightbit::cpu
