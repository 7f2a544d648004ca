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
extern const Kernels kNeonKernels;

extern const Arithmetic kNeonDotprodInt8;
extern const Arithmetic kNeonI8mmInt8;

extern const GgufConversions kPortableGgufConversions;
extern const GgufConversions kAvx2GgufConversions;
extern const GgufConversions kAvx512VnniGgufConversions;
extern const GgufConversions kNeonGgufConversions;

extern const GgufArithmetic kPortableInt8Gguf;
extern const GgufArithmetic kPortableFp32Gguf;
extern const GgufArithmetic kAvx2Int8Gguf;
extern const GgufArithmetic kAvx2Fp32Gguf;
extern const GgufArithmetic kAvx512VnniInt8Gguf;
extern const GgufArithmetic kAvx512VnniFp32Gguf;
extern const GgufArithmetic kAvx512Bf16Gguf;
extern const GgufArithmetic kNeonInt8Gguf;
extern const GgufArithmetic kNeonFp32Gguf;
extern const GgufArithmetic kNeonDotprodInt8Gguf;
extern const GgufArithmetic kNeonI8mmInt8Gguf;

extern const FusedKernels kPortableFused;
extern const FusedKernels kAvx2Fused;
extern const FusedKernels kAvx512VnniFused;
extern const FusedKernels kNeonFused;

}  // namespace tightbit::cpu
