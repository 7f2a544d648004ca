// The warp-wide matrix instruction of sm_80: acc[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes].T
#pragma once

#include "cuda/ptx/control.cuh"
#include "formats/registry.h"
#include "numeric/floats.h"

namespace tightbit::cuda::ptx {

#define TB_MMA(element, type, constraint, instruction)                                           \
  TB_DEVICE void mma(element, type(&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
    asm("mma.sync.aligned." instruction                                                          \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
        : constraint(acc[0]), constraint(acc[1]), constraint(acc[2]), constraint(acc[3])         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                         \
  }

/// float32's range, with 11 significant bits.
struct Tf32 {
  /// To nearest, as the MMA drops the low bits. A NaN must be positive, as arithmetic leaves it.
  TB_DEVICE static uint32_t narrow(float value) {
    constexpr int kHalfStep = 0x1000;
    return min(static_cast<int>(bits_of(value)), INT32_MAX - kHalfStep) + kHalfStep;
  }
};

TB_MMA(Tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
TB_MMA(Int8, int32_t, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
TB_MMA(Float16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
TB_MMA(BFloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
// From sm_89 on. Hopper emulates them in float16.
TB_MMA(Fp8E4m3, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
TB_MMA(Fp8E5m2, float, "+f", "m16n8k32.row.col.f32.e5m2.e5m2.f32")

#undef TB_MMA

}  // namespace tightbit::cuda::ptx
