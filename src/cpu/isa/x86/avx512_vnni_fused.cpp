// The fused ops on both AVX-512 targets.
#include "cpu/isa/tables.h"
#include "cpu/isa/x86/avx512_vnni.h"
#include "cpu/simd/fused.h"

namespace tightbit::cpu {

constinit const FusedKernels kAvx512VnniFused = make_fused_kernels<Avx512Vnni>();

}  // namespace tightbit::cpu
