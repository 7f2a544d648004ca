// AVX-512 as Cascade Lake has it.
#include "cpu/isa/x86/avx512_vnni.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Kernels kAvx512VnniKernels = make_kernels<Avx512Vnni>();

}  // namespace tightbit::cpu
