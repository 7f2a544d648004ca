// Conversions of GGUF's blocks on both AVX-512 targets.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx512_vnni.h"
#include "cpu/simd/convert/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufConversions kAvx512VnniGgufConversions =
    make_gguf_conversions<Avx512Vnni>(GgufFormats{});

}  // namespace tightbit::cpu
