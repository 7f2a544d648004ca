// What the Hopper kernels share: a ring of stages between the copy engine and the warpgroups, and
// one stage's worth of matrix instructions.
#pragma once

#include "cuda/matmul/fragments.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tightbit::cuda {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;
/// Swizzled tiles start at multiples of this.
inline constexpr int kTileAlignment = 1024;

/// In a form that the compiler knows to be the same across the warp.
TB_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

/// A place in a ring of stages. Each stage has a barrier `full`, whose phase ends when its copies
/// have landed, and a barrier `empty`, whose phase ends when its readers are done.
struct RingCursor {
  int stage = 0;
  uint32_t lap = 0;

  [[nodiscard]] TB_DEVICE uint32_t full_parity() const { return lap; }
  /// On the first lap every stage is free.
  [[nodiscard]] TB_DEVICE uint32_t empty_parity() const { return lap ^ 1; }

  TB_DEVICE void advance(int stages, int by = 1) {
    stage += by;
    if (stage < stages) return;
    stage -= stages;
    lap ^= 1;
  }
};

/// Starts sums (+)= a * b.T over one 128-byte row of both tiles.
template <class Element, class Sum, int Count>
TB_DEVICE void start_product(Sum (&sums)[Count], SharedAddress a, SharedAddress b,
                             bool accumulate) {
  ptx::pin(sums);
  ptx::open_batch();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma(Element{}, sums, ptx::describe_tile(a, step * kStepBytes),
               ptx::describe_tile(b, step * kStepBytes), accumulate || step > 0);
  }
  ptx::close_batch();
}

/// The same, with `a` in registers.
template <class Element, int Count>
TB_DEVICE void start_product(float (&sums)[Count], const uint32_t (&a)[kSteps][4], SharedAddress b,
                             bool accumulate) {
  ptx::pin(sums);
  ptx::open_batch();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma(Element{}, sums, a[step], ptx::describe_tile(b, step * kStepBytes),
               accumulate || step > 0);
  }
  ptx::close_batch();
}

template <class Sum, int Count>
TB_DEVICE void await_products(Sum (&sums)[Count]) {
  ptx::wait_for_batches<0>();
  ptx::pin(sums);
}

}  // namespace tightbit::cuda
