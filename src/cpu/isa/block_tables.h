// As in tables.h, these are the only symbols that their files export.
#pragma once

#include "cpu/block_kernels.h"

namespace tightbit::cpu {

extern const BlockArithmetic kPortableInt8Blocks;
extern const BlockArithmetic kPortableFp32Blocks;
extern const BlockArithmetic kAvx2Int8Blocks;
extern const BlockArithmetic kAvx2Fp32Blocks;
extern const BlockArithmetic kAvx512VnniInt8Blocks;
extern const BlockArithmetic kAvx512VnniFp32Blocks;
extern const BlockArithmetic kAvx512Bf16Blocks;

}  // namespace tightbit::cpu
