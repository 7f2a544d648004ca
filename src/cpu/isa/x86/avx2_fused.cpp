// The fused ops on AVX2.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx2.h"
#include "cpu/simd/fused.h"

namespace tightbit::cpu {

constinit const FusedKernels kAvx2Fused = make_fused_kernels<Avx2>();

}  // namespace tightbit::cpu
