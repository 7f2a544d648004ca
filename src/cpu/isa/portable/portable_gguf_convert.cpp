// Conversions of GGUF's blocks on any processor.
#include "cpu/isa/portable/portable.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/convert/gguf_table.h"

namespace tightbit::cpu {

constinit const GgufConversions kPortableGgufConversions =
    make_gguf_conversions<Portable>(GgufFormats{});

}  // namespace tightbit::cpu
