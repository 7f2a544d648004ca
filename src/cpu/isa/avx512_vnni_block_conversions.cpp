// Conversions of GGUF's blocks on both AVX-512 levels.
#include "cpu/isa/avx512_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/conversion_table.h"

namespace tightbit::cpu {
namespace {

struct Avx512Vnni : Avx512Base {};

}  // namespace

constinit const BlockConversions kAvx512VnniBlockConversions =
    make_block_conversions<Avx512Vnni>(GgufFormats{});

}  // namespace tightbit::cpu
