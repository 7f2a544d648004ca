// TMA's loads and stores, and the mbarriers that they complete on.
#pragma once

#include <cuda.h>

#include "cuda/ptx/control.cuh"

namespace tightbit::cuda::ptx {

/// A phase ends when the expected arrivals, and all announced bytes, are in.
class Mbarrier {
 public:
  TB_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  TB_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// With no branch.
  TB_DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::
            "r"(address()),
        "r"(int{condition})
        : "memory");
  }

  /// Stores at that address in another CTA of the cluster, whose barrier here counts the bytes.
  TB_DEVICE void store_in_cta(int rank, SharedAddress to, uint4 words) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(map_to_cta(to, rank)),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(map_to_cta(address(), rank))
        : "memory");
  }

  /// On the barrier at an address from `map_to_cta`.
  TB_DEVICE static void arrive_at(SharedAddress barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  TB_DEVICE void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's earlier `cp_async` calls have landed.
  TB_DEVICE void arrive_after_cp_async() {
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

/// Makes new barriers visible to TMA and to the cluster.
TB_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Makes the writes to shared memory that this thread has made or waited for visible to TMA.
TB_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TB_DEVICE void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

TB_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Whether what a copy reads will be wanted again. If not, it leaves L2 first. Other copies name no
/// policy at all: with one, even the normal one, many SMs that read the same lines at
/// the same time get them a third more slowly.
enum class Reuse : bool { none, likely };

TB_DEVICE uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Where a box starts in its matrix.
struct BoxOrigin {
  int byte;
  int row;
};

/// One matrix of a map that has several.
struct MatrixIndex {
  int index;
};

// Operands 0 to 3 are the policy, the destination, the map and the barrier.
#define TB_LOAD(dimensions, options, operands, ...)                                   \
  if (reuse == Reuse::none)                                                           \
    TB_LOAD_AS(dimensions, options ".L2::cache_hint " operands ", %0", evict_first(), \
               __VA_ARGS__);                                                          \
  else                                                                                \
    TB_LOAD_AS(dimensions, options " " operands, uint64_t{0}, __VA_ARGS__)
#define TB_LOAD_AS(dimensions, rest, policy, ...)                                             \
  asm volatile("cp.async.bulk.tensor." dimensions                                             \
               ".shared::cluster.global.mbarrier::complete_tx::bytes" rest ";" ::"l"(policy), \
               "r"(to), "l"(&map), "r"(landed.address()), __VA_ARGS__                         \
               : "memory")

TB_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, BoxOrigin at, Mbarrier& landed,
                        Reuse reuse = Reuse::likely) {
  TB_LOAD("2d", "", "[%1], [%2, {%4, %5}], [%3]", "r"(at.byte), "r"(at.row));
}

/// From a map made by `line_map`.
TB_DEVICE void tma_load_lines(SharedAddress to, const CUtensorMap& map, int line, int row,
                              Mbarrier& landed, Reuse reuse) {
  TB_LOAD("3d", "", "[%1], [%2, {0, %4, %5}], [%3]", "r"(line), "r"(row));
}

TB_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, BoxOrigin at, Mbarrier& landed,
                        Reuse reuse, MatrixIndex matrix) {
  TB_LOAD("3d", "", "[%1], [%2, {%4, %5, %6}], [%3]", "r"(at.byte), "r"(at.row), "r"(matrix.index));
}

TB_DEVICE void tma_load_lines(SharedAddress to, const CUtensorMap& map, int line, int row,
                              Mbarrier& landed, Reuse reuse, MatrixIndex matrix) {
  TB_LOAD("4d", "", "[%1], [%2, {0, %4, %5, %6}], [%3]", "r"(line), "r"(row), "r"(matrix.index));
}

/// Lands at the same address, and on the same barrier, in the first `ctas` CTAs of the cluster.
TB_DEVICE void tma_load_multicast(SharedAddress to, const CUtensorMap& map, BoxOrigin at,
                                  Mbarrier& landed, int ctas, Reuse reuse) {
  TB_LOAD("2d", ".multicast::cluster", "[%1], [%2, {%4, %5}], [%3], %6", "r"(at.byte), "r"(at.row),
          "h"(static_cast<uint16_t>((1U << ctas) - 1)));
}

#undef TB_LOAD
#undef TB_LOAD_AS

/// Whatever lies outside the matrix is not written.
TB_DEVICE void tma_store(const CUtensorMap& map, BoxOrigin at, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(at.byte), "r"(at.row), "r"(from)
      : "memory");
}

TB_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's last `Pending` groups of stores have read their source.
template <int Pending>
TB_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tightbit::cuda::ptx
