// The fused ops on any processor.
#include "cpu/isa/portable/portable.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/fused.h"

namespace tightbit::cpu {

constinit const FusedKernels kPortableFused = make_fused_kernels<Portable>();

}  // namespace tightbit::cpu
