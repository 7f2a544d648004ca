// Armv8.0's NEON. All the Arm targets share these, but for the integer products.
#include "cpu/isa/arm/neon.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Kernels kNeonKernels = make_kernels<Neon>();

}  // namespace tightbit::cpu
