// Integer products on `sdot`.
#include "cpu/isa/arm/neon_dotprod.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Arithmetic kNeonDotprodInt8 = integer_products<NeonDotprod>();

}  // namespace tightbit::cpu
