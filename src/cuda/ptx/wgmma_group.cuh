// A committed group of four `wgmma`s whose N is chosen at run time, so that one kernel serves tiles
// of every width. One uniform jump leads to the instructions of that N, which use the first N / 2
// accumulators.
//
// It must be one `asm` statement. From a C++ `switch`, ptxas builds the descriptors between the
// instructions, and may serialize them.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace tightbit::cuda::ptx {

/// What N is a multiple of, where it may be up to `capacity`.
constexpr int width_step(int capacity) { return capacity <= 16 ? 8 : 16; }

/// Operands are numbered as if there were always 128 accumulators. No instruction names the rest.
template <class Acc, int Count>
struct PaddedAccumulators {
  Acc (&used)[Count];
  Acc unused[128] = {};

  TB_DEVICE Acc& operator[](int i) { return i < Count ? used[i] : unused[i]; }
};

// Operands 128 to 131 are b, 132 is the jump's index, 133 says whether to accumulate, and a
// follows. NOLINTBEGIN(bugprone-macro-parentheses)
#define TB_WIDTHS_TO_16(X, ...) X(8, 4, __VA_ARGS__) X(16, 8, __VA_ARGS__)
#define TB_WIDTHS_TO_32(X, ...) X(16, 8, __VA_ARGS__) X(32, 16, __VA_ARGS__)
#define TB_WIDTHS_TO_64(X, ...) \
  TB_WIDTHS_TO_32(X, __VA_ARGS__) X(48, 24, __VA_ARGS__) X(64, 32, __VA_ARGS__)
#define TB_WIDTHS_TO_128(X, ...)  \
  TB_WIDTHS_TO_64(X, __VA_ARGS__) \
  X(80, 40, __VA_ARGS__) X(96, 48, __VA_ARGS__) X(112, 56, __VA_ARGS__) X(128, 64, __VA_ARGS__)
#define TB_WIDTHS_TO_256(X, ...)   \
  TB_WIDTHS_TO_128(X, __VA_ARGS__) \
  X(144, 72, __VA_ARGS__)          \
  X(160, 80, __VA_ARGS__)          \
  X(176, 88, __VA_ARGS__)          \
  X(192, 96, __VA_ARGS__)          \
  X(208, 104, __VA_ARGS__)         \
  X(224, 112, __VA_ARGS__) X(240, 120, __VA_ARGS__) X(256, 128, __VA_ARGS__)

#define TB_STEP(n, r, types, operands, flags) \
  "wgmma.mma_async.sync.aligned.m64n" #n types " {" TB_NAMES_##r "}, " operands flags ";\n"
#define TB_LABEL(n, ...) ", n" #n
#define TB_CASE(n, r, types, flags, a0, a1, a2, a3)                                           \
  "n" #n ":\nwgmma.fence.sync.aligned;\n" TB_STEP(n, r, types, a0 ", %128, p", flags)         \
      TB_STEP(n, r, types, a1 ", %129, 1", flags) TB_STEP(n, r, types, a2 ", %130, 1", flags) \
          TB_STEP(n, r, types, a3 ", %131, 1",                                                \
                  flags) "wgmma.commit_group.sync.aligned;\nbra.uni done;\n"
#define TB_JUMP(widths, c, a_inputs, ...)                                                        \
  asm volatile(                                                                                  \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %133, 0;\ntargets: .branchtargets n16" widths(           \
          TB_LABEL, 0) ";\nbrx.idx.uni %132, targets;\n" widths(TB_CASE, __VA_ARGS__) "done:\n}" \
      : TB_ACC_128(c, 0)                                                                         \
      : "l"(b[0]), "l"(b[1]), "l"(b[2]), "l"(b[3]), "r"(width / width_step(2 * Count)),          \
        "r"(int{accumulate}), a_inputs(0), a_inputs(1), a_inputs(2), a_inputs(3)                 \
      : "memory")
#define TB_GROUP(element, type, A, ...)                                                           \
  template <int Count>                                                                            \
  TB_DEVICE void wgmma_group(element, type(&used)[Count], const A(&a)[4], const uint64_t (&b)[4], \
                             uint32_t width, bool accumulate) {                                   \
    static_assert(Count >= 8 && Count <= 128 && (Count & (Count - 1)) == 0);                      \
    PaddedAccumulators<type, Count> acc{used};                                                    \
    if constexpr (Count == 8) TB_JUMP(TB_WIDTHS_TO_16, __VA_ARGS__);                              \
    if constexpr (Count == 16) TB_JUMP(TB_WIDTHS_TO_32, __VA_ARGS__);                             \
    if constexpr (Count == 32) TB_JUMP(TB_WIDTHS_TO_64, __VA_ARGS__);                             \
    if constexpr (Count == 64) TB_JUMP(TB_WIDTHS_TO_128, __VA_ARGS__);                            \
    if constexpr (Count == 128) TB_JUMP(TB_WIDTHS_TO_256, __VA_ARGS__);                           \
  }

#define TB_DESCRIPTOR(i) "l"(a[i])
#define TB_REGISTERS(i) "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3])
#define TB_GROUP_FROM_SHARED(element, type, c, types, flags) \
  TB_GROUP(element, type, uint64_t, c, TB_DESCRIPTOR, types, flags, "%134", "%135", "%136", "%137")
#define TB_GROUP_FROM_REGISTERS(element, types)                                                \
  TB_GROUP(element, float, Fragment, "+f", TB_REGISTERS, types, ", 1, 1, 0",                   \
           "{%134, %135, %136, %137}", "{%138, %139, %140, %141}", "{%142, %143, %144, %145}", \
           "{%146, %147, %148, %149}")
// NOLINTEND(bugprone-macro-parentheses)

using Fragment = uint32_t[4];

TB_GROUP_FROM_SHARED(Int8, int32_t, "+r", "k32.s32.s8.s8", "")
TB_GROUP_FROM_SHARED(Fp8E4m3, float, "+f", "k32.f32.e4m3.e4m3", ", 1, 1")
TB_GROUP_FROM_SHARED(Fp8E5m2, float, "+f", "k32.f32.e5m2.e5m2", ", 1, 1")
TB_GROUP_FROM_REGISTERS(Float16, "k16.f32.f16.f16")
TB_GROUP_FROM_REGISTERS(BFloat16, "k16.f32.bf16.bf16")

}  // namespace tightbit::cuda::ptx
