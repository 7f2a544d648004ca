// AVX2, with FMA and F16C.
#include "cpu/isa/x86/avx2.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Kernels kAvx2Kernels = make_kernels<Avx2>();

}  // namespace tightbit::cpu
