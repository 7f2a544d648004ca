// Per-thread and per-warp moves into, out of and within shared memory.
#pragma once

#include <type_traits>

#include "cuda/ptx/control.cuh"

namespace tightbit::cuda::ptx {

/// It reads nothing, so it may come before the wait for the primary grid.
TB_DEVICE void prefetch_to_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

/// Starts a copy of 16 bytes, of which those from `valid_bytes` on are zeros and are not read.
TB_DEVICE void cp_async(SharedAddress to, const void* from, int valid_bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid_bytes)
               : "memory");
}

TB_DEVICE void cp_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

TB_DEVICE void cp_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

TB_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
TB_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// One, two or four bytes, with zeros above them, or a uint4.
template <class T>
TB_DEVICE auto load_shared(SharedAddress from) {
  std::conditional_t<std::is_integral_v<T>, uint32_t, uint4> loaded;
  if constexpr (sizeof(T) == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(loaded) : "r"(from) : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(loaded) : "r"(from) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(loaded) : "r"(from) : "memory");
  } else {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)
                 : "r"(from)
                 : "memory");
  }
  return loaded;
}

/// One word, two, or a multiple of four, in as few loads as there can be.
template <int Count>
TB_DEVICE void load_shared_words(uint32_t (&words)[Count], SharedAddress from) {
  if constexpr (Count == 1) {
    words[0] = load_shared<uint32_t>(from);
  } else if constexpr (Count == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(from)
                 : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const uint4 loaded = load_shared<uint4>(from + 4 * i);
      words[i] = loaded.x;
      words[i + 1] = loaded.y;
      words[i + 2] = loaded.z;
      words[i + 3] = loaded.w;
    }
  }
}

/// Four matrices of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8, and receives
/// word i % 4 of row i / 4 of each.
TB_DEVICE void ldmatrix(uint32_t (&words)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

/// The reverse, on Hopper. Each matrix may be transposed on the way, as 16-bit elements.
template <bool Transposed>
TB_DEVICE void stmatrix(SharedAddress row, const uint32_t (&words)[4]) {
  if constexpr (Transposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

/// Transposes one such matrix of 16-bit elements, in registers.
TB_DEVICE uint32_t movmatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

}  // namespace tightbit::cuda::ptx
