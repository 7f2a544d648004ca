// The loops around the microkernels, for every format. In BLIS's terms:
//
//   pack x, on all threads                     prepare_chunk, into [chunk][token]
//   each thread, for each work tile            MC x NC = up to 2048 tokens x 64 channels; NR = NC
//     for each chunk of K                      KC = 128 to 512 columns
//       pack w, if it came row-major           2048 columns at a time
//       read its scales, and maybe expand it
//       for each micro-tile of tokens          MR = 1 to 6
//         microkernel, which also prefetches a share of the next chunk
//       add the values of x that its INT8 limbs could not hold, if it is in limbs: see limbs.h
//     epilogue                                 Partition::finish
//
// Many tokens come here in several passes: see ops/linear_run.cpp.
//
// There are two families of microkernels: for codes with tables of scales (codes_plan.h), and for
// GGUF's blocks (gguf_plan.h). A family's `Plan` is a Partition that also has:
//
//   Activations(plan, arena)        x as the microkernels read it, which all threads share
//   Tables(plan, arena)             where one thread puts a chunk's scales
//   microkernels                    by the number of tokens
//   prepare_chunk(x, token, chunk)  fills in part of the Activations
//   pack_panel(rows, count, bytes, panel)
//   Reader                          holds `tile`, the microkernels' argument, for one work tile. It
//                                   has load, expand, prefetched_bytes, skip_tokens and add_outlier
#pragma once

#include <algorithm>

#include "base/parallel.h"
#include "cpu/matmul/partition.h"

namespace tightbit::cpu {

/// One thread's own memory. What a product does not need is null.
template <class Plan>
struct ThreadScratch {
  ThreadScratch(const Plan& plan, Arena& arena)
      : acc(arena.take<float>(plan.accumulator_count())),
        expanded(plan.expands ? arena.take<uint8_t>(kGroupPanels * plan.expanded_panel_bytes)
                              : nullptr),
        packed(plan.product.w.order.is_row_major()
                   ? arena.take<uint8_t>(kGroupPanels * plan.packed_stride)
                   : nullptr),
        tables(plan, arena) {}

  /// [token of the work tile][kGroupChannels]
  float* acc;
  /// One chunk, decoded.
  uint8_t* expanded;
  /// Part of a weight that came row-major.
  uint8_t* packed;
  typename Plan::Tables tables;
};

template <class Plan>
class Worker {
 public:
  Worker(const Plan& plan, const typename Plan::Activations& x, Arena arena)
      : plan_(plan), w_(plan.product.w), x_(x), scratch_(plan, arena) {
    std::fill_n(scratch_.acc, plan.accumulator_count(), 0.0F);
  }

  /// Computes a work tile. Returns the next, which it takes in time to prefetch its first chunk.
  int64_t run(int64_t index, WorkQueue& queue) const {
    const WorkTile work = plan_.work(index);
    const TokenTiling tiling(work.tokens, plan_.microkernels.max_tokens);
    typename Plan::Reader reader(plan_, x_, scratch_.tables, work, tiling.tiles);
    auto& tile = reader.tile;
    for (int64_t chunk = 0; chunk < plan_.chunks; ++chunk) {
      const int64_t column = chunk * plan_.chunk_columns;
      if (scratch_.packed != nullptr && column % Plan::kPackedColumns == 0)
        pack(work.group, column);
      const bool is_last = chunk + 1 == plan_.chunks;
      if (is_last) {
        index = queue.take();
        plan_.prefetch_ending(work);
      }
      const ChannelGroup next_group = is_last ? plan_.work(index).group : work.group;
      const int64_t next_chunk = is_last ? 0 : chunk + 1;
      locate(next_group, next_chunk, tile.ahead);
      locate(work.group, chunk, tile.w.panels);
      reader.load(chunk, {0, next_group.first, next_chunk * plan_.chunk_columns});
      if (plan_.expands) {
        reader.expand(scratch_.expanded);
        for (int p = 0; p < kGroupPanels; ++p)
          tile.w.panels[p] = scratch_.expanded + p * plan_.expanded_panel_bytes;
      }
      multiply(reader, tiling);
      for (const Outlier outlier : plan_.outliers(column))
        reader.add_outlier(column, outlier, scratch_.acc + Plan::kOutlierAccumulators);
    }
    plan_.finish(work, scratch_.acc);
    return index;
  }

 private:
  void pack(const ChannelGroup& group, int64_t column) const {
    const int64_t columns = min_of<int64_t>(Plan::kPackedColumns, plan_.product.k - column);
    const uint8_t* first = w_.data + group.first * w_.stride + w_.row_bytes(column);
    for (int panel = 0; panel < group.panels; ++panel) {
      const int row = panel * kPanelChannels;
      plan_.pack_panel(first + row * w_.stride, min_of(kPanelChannels, group.channels - row),
                       w_.row_bytes(columns), scratch_.packed + panel * plan_.packed_stride);
    }
  }

  /// A group that is short of panels repeats its last one, whose results are never written.
  void locate(const ChannelGroup& group, int64_t chunk,
              const uint8_t* (&panels)[kGroupPanels]) const {
    const bool is_copy = scratch_.packed != nullptr;
    const int64_t stride = is_copy ? plan_.packed_stride : w_.stride;
    const uint8_t* first =
        is_copy ? scratch_.packed : w_.data + group.first / kPanelChannels * stride;
    first += (is_copy ? chunk % (Plan::kPackedColumns / plan_.chunk_columns) : chunk) *
             plan_.chunk_bytes;
    for (int p = 0; p < kGroupPanels; ++p) panels[p] = first + min_of(p, group.panels - 1) * stride;
  }

  /// The macrokernel: one chunk by all the work tile's tokens.
  void multiply(typename Plan::Reader& reader, const TokenTiling& tiling) const {
    auto& tile = reader.tile;
    const int share = reader.prefetched_bytes();
    float* acc = scratch_.acc;
    for (int index = 0; index < tiling.tiles; ++index) {
      const int tokens = tiling.tokens(index);
      tile.acc = acc;
      plan_.microkernels.by_tokens[tokens - 1](tile);
      reader.skip_tokens(tokens);
      acc += tokens * kGroupChannels;
      if ((index + 1) * share < plan_.chunk_bytes) {
        for (const uint8_t*& ahead : tile.ahead) ahead += share;
      }
    }
  }

  const Plan& plan_;
  const Operand& w_;
  const typename Plan::Activations& x_;
  ThreadScratch<Plan> scratch_;
};

/// What constructing a Part takes from an arena, with the room that the arena needs to align it.
template <class Part, class Owner>
std::size_t bytes_of(const Owner& owner) {
  Arena counter;
  [[maybe_unused]] const Part part(owner, counter);
  return counter.required_bytes();
}

inline std::size_t gap_before_task(const Partition& partition) {
  return partition.tasks > 1 ? kTaskGapBytes : 0;
}

template <class Plan>
int64_t scratch_bytes_of(const Plan& plan) {
  return static_cast<int64_t>(bytes_of<typename Plan::Activations>(plan) +
                              plan.tasks *
                                  (gap_before_task(plan) + bytes_of<ThreadScratch<Plan>>(plan)));
}

template <class Plan>
void run(const Plan& plan, std::byte* scratch, const Executor& executor) {
  const std::size_t shared_bytes = bytes_of<typename Plan::Activations>(plan);
  const std::size_t task_bytes = bytes_of<ThreadScratch<Plan>>(plan);
  const std::size_t gap = gap_before_task(plan);
  Arena shared({scratch, shared_bytes});
  const typename Plan::Activations x(plan, shared);
  parallel_for_each(executor, plan.product.m, plan.product.k, [&](int64_t token) {
    for (int64_t chunk = 0; chunk < plan.chunks; ++chunk) plan.prepare_chunk(x, token, chunk);
  });
  WorkQueue queue(plan);
  run_tasks(executor, plan.tasks, [&](int task) {
    const Worker<Plan> worker(
        plan, x, Arena({scratch + shared_bytes + task * (gap + task_bytes) + gap, task_bytes}));
    for (int64_t index = task; index < plan.work_tiles;) index = worker.run(index, queue);
  });
}

}  // namespace tightbit::cpu
