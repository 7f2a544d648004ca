// The fused ops on all the Arm targets.
#include "cpu/isa/arm/neon.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/fused.h"

namespace tightbit::cpu {

constinit const FusedKernels kNeonFused = make_fused_kernels<Neon>();

}  // namespace tightbit::cpu
