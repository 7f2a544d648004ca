// Conversions of GGUF's blocks on AVX2.
#include "cpu/isa/avx2_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/conversion_table.h"

namespace tightbit::cpu {
namespace {

struct Avx2 : Avx2Base {};

}  // namespace

constinit const BlockConversions kAvx2BlockConversions =
    make_block_conversions<Avx2>(GgufFormats{});

}  // namespace tightbit::cpu
