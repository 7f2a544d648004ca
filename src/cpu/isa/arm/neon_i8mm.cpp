// Integer products on `sdot` and `smmla`.
#include "cpu/isa/arm/neon_i8mm.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Arithmetic kNeonI8mmInt8 = integer_products<NeonI8mm>();

}  // namespace tightbit::cpu
