// What the Hopper kernels share: a ring of stages between the copy engine and the warpgroups, and
// one stage's worth of matrix instructions.
#pragma once

#include "cuda/matmul/fragments.cuh"
#include "cuda/matmul/tiles.h"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tightbit::cuda {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;

/// In a form that the compiler knows to be the same across the warp.
TB_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

/// The block's shared memory, at an address that the compiler keeps. Left to itself it works that
/// out again in each round of a loop, from a special register that is slow to read.
TB_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(kTileAlignment) uint8_t bytes[];
  const SharedAddress address = __shfl_sync(kAllLanes, ptx::shared_address(bytes), 0);
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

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

/// A second operand that is not a swizzled tile: see `describe_pieces`.
struct Pieces {
  SharedAddress first;
  int stride;
};

/// A swizzled tile that lies a multiple of 1024 bytes into a stage of the ring.
struct StageTile {
  SharedAddress ring;
  uint32_t stage;
  uint32_t stage_bytes;
  uint32_t offset;
};

/// Only the last sum depends on the stage, which keeps it short.
TB_DEVICE uint64_t describe_step(const StageTile& tile, int step) {
  return ptx::describe_tile(tile.ring, tile.offset / ptx::kDescriptorUnit +
                                           tile.stage * (tile.stage_bytes / ptx::kDescriptorUnit) +
                                           step * (kStepBytes / ptx::kDescriptorUnit));
}

TB_DEVICE uint64_t describe_step(const Pieces& pieces, int step) {
  return ptx::describe_pieces(pieces.first + 2 * step * pieces.stride, pieces.stride);
}

/// Starts sums (+)= a * b.T over one 128-byte row of both tiles.
template <class Element, class Sum, int Count, class Second>
TB_DEVICE void start_product(Sum (&sums)[Count], const StageTile& a, const Second& b,
                             bool accumulate) {
  ptx::pin(sums);
  ptx::open_batch();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma(Element{}, sums, describe_step(a, step), describe_step(b, step),
               accumulate || step > 0);
  }
  ptx::close_batch();
}

/// Some of the row's steps, with `a` in registers, within a batch that is open.
template <class Element, int Count, int Steps, class Second>
TB_DEVICE void add_to_batch(float (&sums)[Count], const uint32_t (&a)[Steps][4], const Second& b,
                            bool accumulate, int first_step) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    ptx::wgmma(Element{}, sums, a[step], describe_step(b, first_step + step),
               accumulate || step > 0);
  }
}

/// The same as a batch of its own.
template <class Element, int Count, int Steps, class Second>
TB_DEVICE void start_product(float (&sums)[Count], const uint32_t (&a)[Steps][4], const Second& b,
                             bool accumulate, int first_step = 0) {
  ptx::pin(sums);
  ptx::open_batch();
  add_to_batch<Element>(sums, a, b, accumulate, first_step);
  ptx::close_batch();
}

template <class Sum, int Count>
TB_DEVICE void await_products(Sum (&sums)[Count]) {
  ptx::wait_for_batches<0>();
  ptx::pin(sums);
}

}  // namespace tightbit::cuda
