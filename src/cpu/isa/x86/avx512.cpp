// AVX-512 with BF16 dot products and VBMI's byte permutes.
#include "cpu/isa/x86/avx512.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Kernels kAvx512Kernels = make_kernels<Avx512>();

}  // namespace tightbit::cpu
