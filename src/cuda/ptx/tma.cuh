// Hopper's tensor copies, and the shared-memory barriers that they complete on.
#pragma once

#include <cuda.h>

#include "cuda/ptx/control.cuh"

namespace tightbit::cuda::ptx {

/// A phase ends when the expected arrivals, and all announced bytes, are in.
class Barrier {
 public:
  TB_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  TB_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// On the barrier at an address from `in_block`.
  TB_DEVICE static void arrive_at(SharedAddress barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  TB_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's earlier `copy_async` calls have landed.
  TB_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  /// Waits for the phase of that parity to end. On a new barrier, parity 1 passes at once.
  TB_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred p;\n"
        "again:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra again;\n}" ::"r"(
            address()),
        "r"(parity)
        : "memory");
  }

  [[nodiscard]] TB_DEVICE SharedAddress address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Makes new barriers visible to the copy engine and to the cluster.
TB_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Makes this thread's writes to shared memory visible to the copy engine.
TB_DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

TB_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// The L2 policy for data that is read once.
TB_DEVICE uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

TB_DEVICE uint64_t evict_normally() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Where a box starts in its matrix.
struct BoxOrigin {
  int byte;
  int row;
};

TB_DEVICE void load_box(SharedAddress to, const CUtensorMap& map, BoxOrigin at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(landed.address())
      : "memory");
}

TB_DEVICE void load_box(SharedAddress to, const CUtensorMap& map, BoxOrigin at, Barrier& landed,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(landed.address()), "l"(policy)
      : "memory");
}

/// From a map made by `line_map`.
TB_DEVICE void load_lines(SharedAddress to, const CUtensorMap& map, int line, int row,
                          Barrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(line), "r"(row), "r"(landed.address()), "l"(policy)
      : "memory");
}

/// Lands at the same address, and on the same barrier, in the first `blocks` blocks of the cluster.
TB_DEVICE void broadcast_box(SharedAddress to, const CUtensorMap& map, BoxOrigin at,
                             Barrier& landed, int blocks, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(landed.address()),
      "h"(static_cast<uint16_t>((1U << blocks) - 1)), "l"(policy)
      : "memory");
}

/// Whatever lies outside the matrix is not written.
TB_DEVICE void store_box(const CUtensorMap& map, BoxOrigin at, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.byte), "r"(at.row), "r"(from)
      : "memory");
}

/// Waits until all but this thread's last `Pending` stores have read their source.
template <int Pending>
TB_DEVICE void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tightbit::cuda::ptx
