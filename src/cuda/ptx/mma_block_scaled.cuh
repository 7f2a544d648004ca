// sm_120's `mma` with block scales: acc[16 x 8] += (a * a_scales) * (b * b_scales).T
//
// The codes lie as those of any `mma`: 32 bytes of each row, of which a lane has four and then four
// more, 16 bytes on. A row's scales for them are the low bytes of one word. Of each quad, lane 0
// gives that of the upper row of a, lane 1 that of its lower row, and lane 0 that of the row of b.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda::ptx {

struct ScaleWords {
  uint32_t a;
  uint32_t b;
};

/// The same by shuffles and TF32, which holds each code times its scale. On a GPU that lacks the
/// instruction, this lets all around it be tested.
template <class F>
TB_DEVICE void emulate_block_scaled(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                                    ScaleWords scales) {
  constexpr int kCodes = 32 / F::kCodeBits;
  const auto scale_of = [](uint32_t word, int lane, int half) {
    const int block = (half * 4 + threadIdx.x % 4) * kCodes / F::kFormat.block_size;
    const auto byte = static_cast<uint8_t>(__shfl_sync(kAllLanes, word, lane, 4) >> (8 * block));
    return F::kScaleCoding == ScaleCoding::e4m3 ? E4m3::decode(byte & 0x7F) : E8m0::decode(byte);
  };
  const float of_a[4] = {scale_of(scales.a, 0, 0), scale_of(scales.a, 1, 0),
                         scale_of(scales.a, 0, 1), scale_of(scales.a, 1, 1)};
  const float of_b[2] = {scale_of(scales.b, 0, 0), scale_of(scales.b, 0, 1)};
#pragma unroll 1
  for (int shift = 0; shift < 32; shift += F::kCodeBits) {
    const auto value = [&](uint32_t codes, float scale) {
      return bits_of(F::decode(codes >> shift & ((1U << F::kCodeBits) - 1)) * scale);
    };
    mma(Tf32{}, acc,
        {value(a[0], of_a[0]), value(a[1], of_a[1]), value(a[2], of_a[2]), value(a[3], of_a[3])},
        value(b[0], of_b[0]), value(b[1], of_b[1]));
  }
}

/// For Nvfp4, Mxfp4 or Mxfp8. NVFP4's scales have no sign here.
template <class F>
TB_DEVICE void mma_block_scaled(float (&acc)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                                ScaleWords scales) {
#if __CUDA_ARCH__ >= 1200
#define TB_MMA(instruction)                                                                        \
  asm("mma.sync.aligned." instruction                                                              \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(scales.a),           \
        "r"(scales.b))
  if constexpr (std::is_same_v<F, Nvfp4>) {
    TB_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  } else if constexpr (std::is_same_v<F, Mxfp4>) {
    TB_MMA("m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0");
  } else {
    TB_MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0");
  }
#undef TB_MMA
#else
  emulate_block_scaled<F>(acc, a, b, scales);
#endif
}

}  // namespace tightbit::cuda::ptx
