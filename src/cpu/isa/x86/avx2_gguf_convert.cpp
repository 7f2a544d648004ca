// Conversions of GGUF's blocks on AVX2.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx2.h"
#include "cpu/simd/convert/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufConversions kAvx2GgufConversions = make_gguf_conversions<Avx2>(GgufFormats{});

}  // namespace tightbit::cpu
