// Hopper's asynchronous matrix instruction, for one warpgroup (four warps):
//
//   acc[64 x N] = a[64 x 32 bytes] * b[N x 32 bytes].T, plus the old accumulators if `accumulate`
//
// Warp w holds rows 16w to 16w + 15. In each lane, acc[i] is at row lane / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include <concepts>

#include "cuda/ptx/control.cuh"
#include "formats/registry.h"
#include "numeric/floats.h"

namespace tightbit::cuda::ptx {

inline constexpr uint32_t kDescriptorStep = 16;
inline constexpr uint32_t kDescriptorAddress = 0x3FFFF;

/// Names a tile in shared memory with rows of 128 bytes, swizzled, that starts at a multiple of
/// 1024 bytes. Adding `steps` of 16 bytes moves to another such tile, or by 32 bytes along the
/// rows.
TB_DEVICE uint64_t swizzled_descriptor(SharedAddress tile, uint32_t steps) {
  constexpr uint64_t kEightRowStride = uint64_t{1024 / kDescriptorStep} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRowStride | ((tile & kDescriptorAddress) / kDescriptorStep + steps);
}

/// Names a tile that is not swizzled. Its rows are 16 bytes long and follow one another, and the
/// next 16 bytes of each lie `piece_stride` further on.
TB_DEVICE uint64_t unswizzled_descriptor(SharedAddress first, int piece_stride) {
  constexpr uint64_t kEightRowStride = uint64_t{8} << 32;
  return kEightRowStride | (piece_stride / kDescriptorStep << 16) |
         (first & kDescriptorAddress) / kDescriptorStep;
}

/// Stops the compiler from moving reads or writes of the accumulators across this point.
template <int Count>
TB_DEVICE void fence_operands(float (&acc)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

template <std::integral Word, int Count>
TB_DEVICE void fence_operands(Word (&acc)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

/// Goes before a group of instructions whose registers other code has touched.
TB_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TB_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
TB_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// PTX wants every register spelled out, so the overloads of `wgmma` come from macros. The first
// argument names the element type. `a` is in shared memory, or in registers, laid out as for `mma`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TB_NAMES_4 "%0, %1, %2, %3"
#define TB_NAMES_8 TB_NAMES_4 ", %4, %5, %6, %7"
#define TB_NAMES_16 TB_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TB_NAMES_24 TB_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TB_NAMES_32 TB_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TB_NAMES_40 TB_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TB_NAMES_48 TB_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TB_NAMES_56 TB_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TB_NAMES_64 TB_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TB_NAMES_72 TB_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TB_NAMES_80 TB_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TB_NAMES_88 TB_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TB_NAMES_96 TB_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TB_NAMES_104 TB_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define TB_NAMES_112 TB_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TB_NAMES_120 TB_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define TB_NAMES_128 TB_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define TB_ACC_4(c, i) c(acc[i]), c(acc[i + 1]), c(acc[i + 2]), c(acc[i + 3])
#define TB_ACC_8(c, i) TB_ACC_4(c, i), TB_ACC_4(c, i + 4)
#define TB_ACC_16(c, i) TB_ACC_8(c, i), TB_ACC_8(c, i + 8)
#define TB_ACC_24(c, i) TB_ACC_16(c, i), TB_ACC_8(c, i + 16)
#define TB_ACC_32(c, i) TB_ACC_16(c, i), TB_ACC_16(c, i + 16)
#define TB_ACC_40(c, i) TB_ACC_32(c, i), TB_ACC_8(c, i + 32)
#define TB_ACC_48(c, i) TB_ACC_32(c, i), TB_ACC_16(c, i + 32)
#define TB_ACC_56(c, i) TB_ACC_32(c, i), TB_ACC_24(c, i + 32)
#define TB_ACC_64(c, i) TB_ACC_32(c, i), TB_ACC_32(c, i + 32)
#define TB_ACC_72(c, i) TB_ACC_64(c, i), TB_ACC_8(c, i + 64)
#define TB_ACC_80(c, i) TB_ACC_64(c, i), TB_ACC_16(c, i + 64)
#define TB_ACC_88(c, i) TB_ACC_64(c, i), TB_ACC_24(c, i + 64)
#define TB_ACC_96(c, i) TB_ACC_64(c, i), TB_ACC_32(c, i + 64)
#define TB_ACC_128(c, i) TB_ACC_64(c, i), TB_ACC_64(c, i + 64)

// `r` is the number of accumulators, so the other operands are numbered r, r1, r2 and so on.
#define TB_FROM_SHARED(element, type, c, types, signs, n, r, r1, r2)                      \
  TB_DEVICE void wgmma(element, type(&acc)[r], uint64_t a, uint64_t b, bool accumulate) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #r2                                 \
                 ", 0;\n"                                                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32." types " {" TB_NAMES_##r    \
                 "}, %" #r ", %" #r1 ", p" signs ";\n}"                                   \
                 : TB_ACC_##r(c, 0)                                                       \
                 : "l"(a), "l"(b), "r"(int{accumulate}));                                 \
  }

#define TB_FROM_REGISTERS(element, types, flags, n, r, r1, r2, r3, r4, r5)                    \
  TB_DEVICE void wgmma(element, float (&acc)[r], const uint32_t (&a)[4], uint64_t b,          \
                       bool accumulate) {                                                     \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #r5                                     \
                 ", 0;\n"                                                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" TB_NAMES_##r               \
                 "}, {%" #r ", %" #r1 ", %" #r2 ", %" #r3 "}, %" #r4 ", p, " flags ";\n}"     \
                 : TB_ACC_##r("+f", 0)                                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate})); \
  }

#define TB_WGMMA(n, r, r1, r2, r3, r4, r5)                                           \
  TB_FROM_SHARED(Int8, int32_t, "+r", "s32.s8.s8", "", n, r, r1, r2)                 \
  TB_FROM_SHARED(Fp8E4m3, float, "+f", "f32.e4m3.e4m3", ", 1, 1", n, r, r1, r2)      \
  TB_FROM_SHARED(Fp8E5m2, float, "+f", "f32.e5m2.e5m2", ", 1, 1", n, r, r1, r2)      \
  TB_FROM_REGISTERS(Fp8E4m3, "k32.f32.e4m3.e4m3", "1, 1", n, r, r1, r2, r3, r4, r5)  \
  TB_FROM_REGISTERS(Float16, "k16.f32.f16.f16", "1, 1, 0", n, r, r1, r2, r3, r4, r5) \
  TB_FROM_REGISTERS(BFloat16, "k16.f32.bf16.bf16", "1, 1, 0", n, r, r1, r2, r3, r4, r5)
// NOLINTEND(bugprone-macro-parentheses)

TB_WGMMA(8, 4, 5, 6, 7, 8, 9)
TB_WGMMA(16, 8, 9, 10, 11, 12, 13)
TB_WGMMA(32, 16, 17, 18, 19, 20, 21)
TB_WGMMA(48, 24, 25, 26, 27, 28, 29)
TB_WGMMA(64, 32, 33, 34, 35, 36, 37)
TB_WGMMA(80, 40, 41, 42, 43, 44, 45)
TB_WGMMA(96, 48, 49, 50, 51, 52, 53)
TB_WGMMA(112, 56, 57, 58, 59, 60, 61)
TB_WGMMA(128, 64, 65, 66, 67, 68, 69)
TB_WGMMA(144, 72, 73, 74, 75, 76, 77)
TB_WGMMA(160, 80, 81, 82, 83, 84, 85)
TB_WGMMA(176, 88, 89, 90, 91, 92, 93)
TB_WGMMA(192, 96, 97, 98, 99, 100, 101)
TB_WGMMA(256, 128, 129, 130, 131, 132, 133)

}  // namespace tightbit::cuda::ptx
