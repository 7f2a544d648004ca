// `cp.async` under a predicate, which unlike a branch lets other instructions mix with it.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace tightbit::cuda::ptx {

TB_DEVICE void cp_async_if(bool condition, SharedAddress to, const void* from) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;\n}" ::"r"(to),
      "l"(from), "r"(uint32_t{condition})
      : "memory");
}

}  // namespace tightbit::cuda::ptx
