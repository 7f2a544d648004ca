// These tables are all that the instruction sets' files export, so no code built for a wider one
// can be linked in where baseline code was meant.
#pragma once

#include "cpu/block_conversions.h"
#include "cpu/block_kernels.h"
#include "cpu/kernels.h"
#include "cpu/producer_kernels.h"

namespace tightbit::cpu {

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kAvx512Kernels;

extern const BlockConversions kPortableBlockConversions;
extern const BlockConversions kAvx2BlockConversions;
extern const BlockConversions kAvx512VnniBlockConversions;

extern const BlockArithmetic kPortableInt8Blocks;
extern const BlockArithmetic kPortableFp32Blocks;
extern const BlockArithmetic kAvx2Int8Blocks;
extern const BlockArithmetic kAvx2Fp32Blocks;
extern const BlockArithmetic kAvx512VnniInt8Blocks;
extern const BlockArithmetic kAvx512VnniFp32Blocks;
extern const BlockArithmetic kAvx512Bf16Blocks;

extern const ProducerKernels kPortableProducers;
extern const ProducerKernels kAvx2Producers;
extern const ProducerKernels kAvx512VnniProducers;

}  // namespace tightbit::cpu
