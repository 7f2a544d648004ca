// Any processor.
#include "cpu/isa/portable/portable.h"
#include "cpu/isa/tables.h"
#include "cpu/simd/table.h"

namespace tightbit::cpu {

constinit const Kernels kPortableKernels = make_kernels<Portable>();

}  // namespace tightbit::cpu
