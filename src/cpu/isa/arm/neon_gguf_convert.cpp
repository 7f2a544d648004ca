// Conversions of GGUF's blocks on all the Arm targets.
#include "cpu/isa/arm/neon.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/convert/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufConversions kNeonGgufConversions = make_gguf_conversions<Neon>(GgufFormats{});

}  // namespace tightbit::cpu
