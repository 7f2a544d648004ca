// Fences for the assembler, which orders instructions to save registers and not time. It starts no
// work early across an exit, and it cannot tell that the exits here are never taken.
#pragma once

#include "cuda/ptx/control.cuh"

namespace tightbit::cuda::ptx {

/// Has the warp issue all the loads before this, where it might otherwise wait for one and work on
/// it first. The barrier keeps them from moving down.
TB_DEVICE void issue_loads(int positive) {
  __syncwarp();
  asm volatile("{\n.reg .pred p;\nsetp.le.s32 p, %0, 0;\n@p exit;\n}" ::"r"(positive) : "memory");
}

/// Has an address worked out by now: before the wait for the primary grid, that takes no time.
TB_DEVICE void settle(const void* not_null) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.u64 p, %0, 0;\n@p exit;\n}" ::"l"(not_null) : "memory");
}

/// The lane's index, read anew. What is worked out from it then stays where it is written, and
/// holds no register through a mainloop.
TB_DEVICE int fresh_lane_index() {
  uint32_t lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % 32);
}

/// The same for any value.
TB_DEVICE int fresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// An address that is held whole, and not as a base and an offset that each use must add.
TB_DEVICE const uint8_t* held(const uint8_t* address) {
  asm("" : "+l"(address));
  return address;
}

/// A move that stays in its branch. The compiler would rather select an address, which takes an
/// array out of registers.
TB_DEVICE float copy_register(float value) {
  float copy = 0.0F;
  asm volatile("mov.f32 %0, %1;" : "=f"(copy) : "f"(value));
  return copy;
}

}  // namespace tightbit::cuda::ptx
