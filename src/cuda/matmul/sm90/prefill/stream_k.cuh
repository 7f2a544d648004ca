// Stream-K's fix-up: adding up the parts of a tile that several CTAs have computed.
//
// Each part draws a ticket from the tile's counter when it is nearly done. All but the last to draw
// store their accumulators in the workspace, and go on. The last adds the parts in the order of K,
// so the bits do not depend on who that is, and runs the epilogue.
//
//   x warp        has asked for the part's last stage --loaded--> output warp
//   output warp   draws; if last, waits for the others' stores --decided--> consumers
//   consumers     store, or load and add                        --stored--> output warp: publishes
//
// So a CTA waits only for those that hold a ticket, which are running. That cannot deadlock,
// however few SMs the grid is given.
#pragma once

#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/sm90/prefill/config.h"

namespace tightbit::cuda::prefill {

inline constexpr int kConsumerWarpgroups = kRows / kWarpgroupRows;
inline constexpr int kConsumerWarps = kConsumerWarpgroups * kWarpgroupWarps;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;

/// Between the warps of one CTA, for one part of a tile. Its barriers have a single phase.
class StreamKHandoff {
 public:
  TB_DEVICE void init() {
    loaded_.init(1);
    decided_.init(1);
    stored_.init(kConsumerThreads);
  }

  /// For one thread.
  TB_DEVICE void announce_loads() { loaded_.arrive(); }

  /// For a whole warp. Returns whether this CTA writes the tile.
  TB_DEVICE bool draw_ticket(const StreamKWorkspace& workspace, TileParts parts, int cluster_size) {
    constexpr uint32_t kPublished = 1U << 16;
    const int first_cta = parts.first_cluster * cluster_size + ptx::cluster_rank();
    uint32_t* const counter = workspace.counters + first_cta;
    const uint32_t others = parts.count - 1;
    loaded_.wait(0);
    uint32_t ticket = 0;
    if (lane_index() == 0) ticket = atomicAdd(counter, 1) % kPublished;
    const bool is_last = __shfl_sync(kAllLanes, ticket, 0) == others;
    if (lane_index() == 0) {
      while (is_last && ptx::load_and_acquire(counter) / kPublished != others) {
      }
      first_cta_ = first_cta;
      own_ = (static_cast<int>(blockIdx.x) - first_cta) / cluster_size;
      parts_ = is_last ? parts.count : 0;
      decided_.arrive();
      if (!is_last) {
        stored_.wait(0);
        ptx::add_and_release(counter, kPublished);
      }
    }
    __syncwarp();
    return is_last;
  }

  /// For each consumer thread. Returns whether `acc` now holds the whole tile's accumulators.
  template <class Acc, int Count>
  TB_DEVICE bool combine(const StreamKWorkspace& workspace, int cluster_size, int columns,
                         Acc (&acc)[Count]) {
    decided_.wait(0);
    const auto slot = [&](int part) {
      const int index = 2 * (first_cta_ + part * cluster_size) + (part == 0 ? 1 : 0);
      return static_cast<uint4*>(workspace.parts) + index * (kRows / kQuad) * columns +
             threadIdx.x - kWarpgroupThreads;
    };
    // The first two parts commute. A later one must take its turn, from memory.
    const bool stays = parts_ > 0 && own_ <= 1;
    if (!stays) store(slot(own_), columns, acc);
    if (parts_ == 0) {
      stored_.arrive();
      return false;
    }
#pragma unroll
    for (Acc& each : acc) each = stays ? each : static_cast<Acc>(-0.0F);
#pragma unroll 1
    for (int part = 0; part < parts_; ++part) {
      if (!stays || part != own_) add(slot(part), columns, acc);
    }
    return true;
  }

 private:
  /// A thread has that many accumulators for each 8 columns.
  static constexpr int kQuad = 4;

  template <class Acc, int Count>
  TB_DEVICE static void store(uint4* to, int columns, const Acc (&acc)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i += kQuad) {
      const auto bits = [&](int j) { return __builtin_bit_cast(uint32_t, acc[i + j]); };
      if (2 * i < columns)
        __stcg(to + i / kQuad * kConsumerThreads, uint4{bits(0), bits(1), bits(2), bits(3)});
    }
  }

  /// Each batch of loads takes a trip to L2, so they are as large as the registers allow.
  template <class Acc, int Count>
  TB_DEVICE static void add(const uint4* from, int columns, Acc (&acc)[Count]) {
    constexpr int kBatch = 48;
#pragma unroll
    for (int first = 0; first < Count; first += kBatch) {
      if (2 * first >= columns) return;
      uint4 loaded[kBatch / kQuad] = {};
#pragma unroll
      for (int i = first; i < min_of(first + kBatch, Count); i += kQuad) {
        if (2 * i < columns)
          loaded[(i - first) / kQuad] = __ldcg(from + i / kQuad * kConsumerThreads);
      }
#pragma unroll
      for (int i = first; i < min_of(first + kBatch, Count); i += kQuad) {
        const uint4 quad = loaded[(i - first) / kQuad];
        acc[i] += __builtin_bit_cast(Acc, quad.x);
        acc[i + 1] += __builtin_bit_cast(Acc, quad.y);
        acc[i + 2] += __builtin_bit_cast(Acc, quad.z);
        acc[i + 3] += __builtin_bit_cast(Acc, quad.w);
      }
    }
  }

  ptx::Mbarrier loaded_;
  ptx::Mbarrier decided_;
  ptx::Mbarrier stored_;
  /// The CTA that has the first part, this one's part, and their number if it is to add them up.
  int first_cta_;
  int own_;
  int parts_;
};

}  // namespace tightbit::cuda::prefill
