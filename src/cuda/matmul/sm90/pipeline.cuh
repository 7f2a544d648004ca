// What the decode and prefill kernels share: the state of a TMA pipeline, and a stage's `wgmma`s.
#pragma once

#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/common/scheme.h"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma_group.cuh"

namespace tightbit::cuda {

/// What the kernels for a scheme need of the GPU.
constexpr Features sm90_needs(Scheme scheme) {
  Features needs({Feature::wgmma, Feature::tma}, kSm90SharedBytes);
  needs.add(Feature::fp8_mma, activation_bytes(scheme) == 1);
  return needs;
}

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
inline constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;

/// In a form that the compiler knows to be the same across the warp.
TB_DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
TB_DEVICE int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

/// The CTA's shared memory, at an address that the compiler keeps. Left to itself it works that
/// out again in each iteration, from a special register that is slow to read.
TB_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(kTileAlignment) uint8_t bytes[];
  const SharedAddress address = __shfl_sync(kAllLanes, ptx::shared_address(bytes), 0);
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

/// A place in a pipeline of stages. Each stage has a barrier `full`, whose phase ends when its
/// copies have landed, and a barrier `empty`, whose phase ends when its readers are done.
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  [[nodiscard]] TB_DEVICE uint32_t full_parity() const { return phase; }
  /// In the first phase every stage is empty.
  [[nodiscard]] TB_DEVICE uint32_t empty_parity() const { return phase ^ 1; }

  TB_DEVICE void advance(int stages, int by = 1) {
    stage += by;
    if (stage < stages) return;
    stage -= stages;
    phase ^= 1;
  }
};

/// A B operand that is not a swizzled tile: see `unswizzled_descriptor`.
struct Pieces {
  SharedAddress first;
  int stride;
};

/// A swizzled tile that lies a multiple of 1024 bytes into a stage of the pipeline.
struct StageTile {
  SharedAddress first_stage;
  uint32_t stage;
  uint32_t stage_bytes;
  uint32_t offset;

  [[nodiscard]] TB_DEVICE SharedAddress address() const {
    return first_stage + stage * stage_bytes + offset;
  }
};

/// Only the last addition depends on the stage, which keeps it short.
TB_DEVICE uint64_t descriptor_at(const StageTile& tile, int step) {
  return ptx::swizzled_descriptor(tile.first_stage,
                                  tile.offset / ptx::kDescriptorStep +
                                      tile.stage * (tile.stage_bytes / ptx::kDescriptorStep) +
                                      step * (kStepBytes / ptx::kDescriptorStep));
}

TB_DEVICE uint64_t descriptor_at(const Pieces& pieces, int step) {
  return ptx::unswizzled_descriptor(pieces.first + 2 * step * pieces.stride, pieces.stride);
}

/// Issues and commits acc (+)= a * b.T over one 128-byte row of both tiles.
template <class Element, class Acc, int Count, class Second>
TB_DEVICE void issue_wgmmas(Acc (&acc)[Count], const StageTile& a, const Second& b,
                            bool accumulate) {
  ptx::fence_operands(acc);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma(Element{}, acc, descriptor_at(a, step), descriptor_at(b, step),
               accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

/// Some of the row's steps, with `a` in registers, in a group that is not yet committed.
template <class Element, int Count, int Steps, class Second>
TB_DEVICE void append_wgmmas(float (&acc)[Count], const uint32_t (&a)[Steps][4], const Second& b,
                             bool accumulate, int first_step) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    ptx::wgmma(Element{}, acc, a[step], descriptor_at(b, first_step + step),
               accumulate || step > 0);
  }
}

/// The same as a group of its own.
template <class Element, int Count, int Steps, class Second>
TB_DEVICE void issue_wgmmas(float (&acc)[Count], const uint32_t (&a)[Steps][4], const Second& b,
                            bool accumulate, int first_step = 0) {
  ptx::fence_operands(acc);
  ptx::wgmma_fence();
  append_wgmmas<Element>(acc, a, b, accumulate, first_step);
  ptx::wgmma_commit();
}

/// The N of a tile's `wgmma`s, where that is chosen at run time.
struct Width {
  uint32_t columns;
};

/// `issue_wgmmas` from registers, for the first columns of b.
template <class Element, int Count>
TB_DEVICE void issue_wgmmas(float (&acc)[Count], const uint32_t (&a)[kSteps][4], const StageTile& b,
                            bool accumulate, Width width) {
  uint64_t of_b[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) of_b[step] = descriptor_at(b, step);
  ptx::wgmma_group(Element{}, acc, a, of_b, width.columns, accumulate);
}

template <class Acc, int Count>
TB_DEVICE void wait_for_wgmmas(Acc (&acc)[Count]) {
  ptx::wgmma_wait<0>();
  ptx::fence_operands(acc);
}

}  // namespace tightbit::cuda
