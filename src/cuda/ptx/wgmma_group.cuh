// A committed group of four `wgmma`s whose N is chosen at run time, so that one kernel serves tiles
// of every width. One uniform jump leads to the instructions of that N, which use the first N / 2
// accumulators.
//
// It must be one `asm` statement. From a C++ `switch`, ptxas builds the descriptors between the
// instructions, and may serialize them.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace tightbit::cuda::ptx {

// Operands 128 to 131 are b, 132 is the jump's index, 133 says whether to accumulate, and a
// follows. NOLINTBEGIN(bugprone-macro-parentheses)
// clang-format off
#define TB_WIDTHS(X, ...)                                                                       \
  X(64, 32, __VA_ARGS__) X(80, 40, __VA_ARGS__) X(96, 48, __VA_ARGS__) X(112, 56, __VA_ARGS__)   \
  X(128, 64, __VA_ARGS__) X(144, 72, __VA_ARGS__) X(160, 80, __VA_ARGS__)                       \
  X(176, 88, __VA_ARGS__) X(192, 96, __VA_ARGS__) X(208, 104, __VA_ARGS__)                      \
  X(224, 112, __VA_ARGS__) X(240, 120, __VA_ARGS__) X(256, 128, __VA_ARGS__)
// clang-format on
#define TB_STEP(n, r, types, operands) \
  "wgmma.mma_async.sync.aligned.m64n" #n types " {" TB_NAMES_##r "}, " operands ", 1, 1, 0;\n"
#define TB_LABEL(n, ...) ", n" #n
#define TB_CASE(n, r, types)                                                            \
  "n" #n ":\nwgmma.fence.sync.aligned;\n" TB_STEP(                                      \
      n, r, types,                                                                      \
      "{%134, %135, %136, %137}, %128, p") TB_STEP(n, r, types,                         \
                                                   "{%138, %139, %140, %141}, %129, 1") \
      TB_STEP(n, r, types, "{%142, %143, %144, %145}, %130, 1") TB_STEP(                \
          n, r, types,                                                                  \
          "{%146, %147, %148, %149}, %131, 1") "wgmma.commit_group.sync.aligned;\nbra.uni done;\n"
#define TB_REGISTERS(i) "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3])
#define TB_GROUP(element, types)                                                                    \
  TB_DEVICE void wgmma_group(element, float (&acc)[128], const uint32_t (&a)[4][4],                 \
                             const uint64_t (&b)[4], uint32_t width, bool accumulate) {             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %133, 0;\n"                                    \
                 "targets: .branchtargets n64, n64, n64, n64" TB_WIDTHS(TB_LABEL, 0) ";\n"        \
                 "brx.idx.uni %132, targets;\n" TB_WIDTHS(TB_CASE, types) "done:\n}"              \
                 : TB_ACC_128("+f", 0)                                                            \
                 : "l"(b[0]), "l"(b[1]), "l"(b[2]), "l"(b[3]), "r"(width / 16),                   \
                   "r"(int{accumulate}), TB_REGISTERS(0), TB_REGISTERS(1), TB_REGISTERS(2),       \
                   TB_REGISTERS(3)                                                                \
                 : "memory"); \
  }
// NOLINTEND(bugprone-macro-parentheses)

// For any multiple of 16 from 64 to 256.
TB_GROUP(Float16, "k16.f32.f16.f16")
TB_GROUP(BFloat16, "k16.f32.bf16.bf16")

}  // namespace tightbit::cuda::ptx
