// Ordering between kernels, between the blocks of a cluster, and between warps.
#pragma once

#include "base/bits.h"

namespace tightbit::cuda::ptx {

#define TB_DEVICE __device__ __forceinline__

/// An address in the shared window: of this block, unless it comes from `in_block`.
using SharedAddress = uint32_t;

TB_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// Under programmatic dependent launch a kernel starts while its predecessor runs. Every kernel
/// that is launched so must call this before it touches global memory (packed weights aside).
TB_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start, once a thread of every block has called this or has left.
TB_DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Both, for a kernel with no better moment to release its successor.
TB_DEVICE void follow_predecessor() {
  wait_for_predecessor();
  release_successor();
}

/// A barrier, numbered from 1, for `threads` threads of the block.
TB_DEVICE void sync_group(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The rest is for Hopper.

TB_DEVICE int cluster_rank() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

TB_DEVICE uint32_t cluster_index() {
  uint32_t index = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

/// The same place in the shared memory of another block of the cluster.
TB_DEVICE SharedAddress in_block(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

TB_DEVICE uint4 load_from_cluster(SharedAddress address) {
  uint4 words;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

/// A barrier for the whole cluster, in two halves, after which each block sees the others' shared
/// memory. The barrier's own fences would also wait for global memory, which takes most of a
/// microsecond.
TB_DEVICE void arrive_in_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\nbarrier.cluster.arrive.relaxed;" ::
          : "memory");
}

TB_DEVICE void wait_for_cluster() {
  asm volatile("barrier.cluster.wait;\nfence.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
}

TB_DEVICE void sync_cluster() {
  arrive_in_cluster();
  wait_for_cluster();
}

/// The same barrier, publishing nothing. It keeps a block alive while others still use its memory.
TB_DEVICE void meet_cluster() {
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
TB_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
TB_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace tightbit::cuda::ptx
