// Each table is the only symbol that its file exports, so no code built for a wider instruction set
// can be linked in where baseline code was meant.
#pragma once

#include "cpu/block_conversions.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kAvx512Kernels;

extern const BlockConversions kPortableBlockConversions;
extern const BlockConversions kAvx2BlockConversions;
extern const BlockConversions kAvx512VnniBlockConversions;

}  // namespace tightbit::cpu
