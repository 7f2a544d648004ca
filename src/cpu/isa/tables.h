// These tables are all that the instruction sets' files export, so no code built for a wider one
// can be linked in where baseline code was meant.
#pragma once

#include "cpu/convert/gguf_kernels.h"
#include "cpu/fused/kernels.h"
#include "cpu/kernels.h"
#include "cpu/matmul/gguf_microkernels.h"

namespace tightbit::cpu {

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kAvx512Kernels;

extern const GgufConversions kPortableGgufConversions;
extern const GgufConversions kAvx2GgufConversions;
extern const GgufConversions kAvx512VnniGgufConversions;

extern const GgufArithmetic kPortableInt8Gguf;
extern const GgufArithmetic kPortableFp32Gguf;
extern const GgufArithmetic kAvx2Int8Gguf;
extern const GgufArithmetic kAvx2Fp32Gguf;
extern const GgufArithmetic kAvx512VnniInt8Gguf;
extern const GgufArithmetic kAvx512VnniFp32Gguf;
extern const GgufArithmetic kAvx512Bf16Gguf;

extern const FusedKernels kPortableFused;
extern const FusedKernels kAvx2Fused;
extern const FusedKernels kAvx512VnniFused;

}  // namespace tightbit::cpu
