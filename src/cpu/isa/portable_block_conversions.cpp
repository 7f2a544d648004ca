// Conversions of GGUF's blocks on any processor.
#include "cpu/isa/portable_base.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/conversion_table.h"

namespace tightbit::cpu {
namespace {

struct Portable : PortableBase {};

}  // namespace

constinit const BlockConversions kPortableBlockConversions =
    make_block_conversions<Portable>(GgufFormats{});

}  // namespace tightbit::cpu
