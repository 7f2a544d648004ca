// Products with GGUF's blocks, on any processor.
#include "cpu/isa/portable_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/block_table.h"

namespace tightbit::cpu {
namespace {

struct Portable : PortableBase {};

}  // namespace

constinit const BlockArithmetic kPortableInt8Blocks =
    integer_block_kernels<Portable>(GgufFormats{});
constinit const BlockArithmetic kPortableFp32Blocks =
    float_block_kernels<Fp32Dot<Portable>>(GgufFormats{});

}  // namespace tightbit::cpu
