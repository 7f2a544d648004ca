// Products with GGUF's blocks, on AVX2.
#include "cpu/isa/avx2_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/block_table.h"

namespace tightbit::cpu {
namespace {

struct Avx2 : Avx2Base {};

}  // namespace

constinit const BlockArithmetic kAvx2Int8Blocks = integer_block_kernels<Avx2>(GgufFormats{});
constinit const BlockArithmetic kAvx2Fp32Blocks = float_block_kernels<Fp32Dot<Avx2>>(GgufFormats{});

}  // namespace tightbit::cpu
