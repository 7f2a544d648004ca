// Ordering between kernels, between the CTAs of a cluster, and between warps.
#pragma once

#include "base/bits.h"

namespace tightbit::cuda::ptx {

#define TB_DEVICE __device__ __forceinline__

/// An address in the shared window: of this CTA, unless it comes from `map_to_cta`.
using SharedAddress = uint32_t;

TB_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// Under programmatic dependent launch (PDL) a grid starts while the primary grid, the one before
/// it, runs. Every kernel that is launched so must call this before it touches global memory
/// (packed weights aside).
TB_DEVICE void wait_for_primary_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the dependent grid start, once a thread of every CTA has called this or has left.
TB_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Both, for a kernel with no better moment to launch its dependents.
TB_DEVICE void wait_and_launch_dependents() {
  wait_for_primary_grid();
  launch_dependents();
}

/// The other way round, for a short kernel that prepares x for a product. That one can then load
/// its weight while the product before it ends.
TB_DEVICE void launch_dependents_and_wait() {
  launch_dependents();
  wait_for_primary_grid();
}

/// A barrier, numbered from 1, for `threads` threads of the CTA.
TB_DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Adds to a counter in global memory, after all writes that this thread has made or waited for.
TB_DEVICE void add_and_release(uint32_t* counter, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

TB_DEVICE uint32_t load_and_acquire(const uint32_t* counter) {
  uint32_t value = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// The rest is for Hopper.

TB_DEVICE int cluster_rank() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// The same place in the shared memory of another CTA of the cluster.
TB_DEVICE SharedAddress map_to_cta(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// A barrier for the whole cluster, in two halves, after which each CTA sees the others' shared
/// memory. The barrier's own fences would also wait for global memory, which takes most of a
/// microsecond.
TB_DEVICE void cluster_arrive() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\nbarrier.cluster.arrive.relaxed;" ::
          : "memory");
}

TB_DEVICE void cluster_wait() {
  asm volatile("barrier.cluster.wait;\nfence.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
}

TB_DEVICE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

/// The same barrier, publishing nothing. It keeps a CTA alive while others still use its memory.
TB_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// True in one lane of a converged warp, the same one every time. Let the whole warp run a loop
/// that waits, and elect inside it: lanes left outside run on, and spoil the uniform registers they
/// share.
TB_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

template <int Registers>
TB_DEVICE void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
TB_DEVICE void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace tightbit::cuda::ptx
