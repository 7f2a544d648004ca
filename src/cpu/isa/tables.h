// Each table is the only symbol that its file exports, so no code built for a wider instruction set
// can be linked in where baseline code was meant.
#pragma once

#include "cpu/kernels.h"

namespace tightbit::cpu {

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kAvx512Kernels;

}  // namespace tightbit::cpu
