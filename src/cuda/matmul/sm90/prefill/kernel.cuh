// The prefill kernel: out[M, N] = x[M, K] * w[N, K].T for many tokens, on `wgmma` and TMA. It is
// persistent and warp-specialized, with two cooperative consumer warpgroups, so that the tensor
// cores never wait. One CTA stays on each SM, and takes tiles from the TileScheduler. Under
// stream-K some are parts of a tile: see stream_k.cuh.
//
//   producer warpgroup       shared memory               2 consumer warpgroups, 64 rows each
//
//   weight warp --TMA-->     stages: [A | B]   --full--> Mainloop::run
//   x warp      --TMA-->                       <-empty--      |
//   scale warp  --------->   scales and bias   --------> epilogue, in registers
//   output warp <-TMA store- epilogue subtiles <-stmatrix-----+
//
// A stage is 128 rows of A, as their Scheme lays them out, and [kColumns x 128 bytes] of B. The two
// CTAs of a cluster each load half of B, and multicast it. The producers run ahead into the next
// tile, and give most of their registers to the consumers.
//
// A `Mainloop` supplies the rest. There are two: prefill_w8a8.cu and mixed_input.cuh.
//
//   Shape                 a TileShape
//   run(consumer, work)   computes a warp's share of one WorkTile, and writes it
//   ScaleLoader           if the shape is scaled, its ScaleProducer
#pragma once

#include <numeric>

#include "cuda/matmul/sm90/prefill/consumer.cuh"

namespace tightbit::cuda::prefill {

inline constexpr int kThreads = kWarpgroupThreads + kConsumerWarps * kWarpSize;

enum ProducerWarp : int { kWeightWarp, kActivationWarp, kOutputWarp, kScaleWarp };

/// For each thread. Two sets of per-K-tile accumulators beside decoded weights need all that can be
/// had, and block scales need some left for the warp that loads them.
template <class Shape>
inline constexpr int kConsumerRegisters = [] {
  if (Shape::kScaled) return 224;
  return Shape::kScheme == Scheme::w4a8 ? 240 : 232;
}();
inline constexpr int kRegistersAtLaunch = 168;
template <class Shape>
inline constexpr int kProducerRegisters =
    kRegistersAtLaunch - kConsumerWarpgroups * (kConsumerRegisters<Shape> - kRegistersAtLaunch);

template <class Shape, class Body>
TB_DEVICE void for_each_work(const Params& p, const Body& body) {
  const int2 size = oriented<Shape>(kRows, stages_of<Shape>(p).columns);
  const uint32_t cluster = p.cluster == 1 ? blockIdx.x : blockIdx.x / kMaxCluster;
  if constexpr (Shape::kHasStreamK) {
    p.scheduler.for_each_work(size.x, size.y, cluster, ptx::cluster_rank(), body);
  } else {
    p.scheduler.for_each_whole_work(size.x, size.y, cluster, ptx::cluster_rank(), body);
  }
}

/// One operand's producer.
template <bool IsWeight, class Shape>
TB_DEVICE void load_tiles(const Params& p, SharedStorage<Shape>& shared) {
  const StageLayout layout = stages_of<Shape>(p);
  const auto reuse = IsWeight && p.reads_weight_once ? ptx::Reuse::none : ptx::Reuse::likely;
  PipelineState state;
  // `load(stage, step, full)` starts the copies.
  const auto for_each_stage = [&](KTileRange k_tiles, const auto& load) TB_INLINE_LAMBDA {
    const int end = k_tiles.end() * Shape::kKTileStages;
#pragma unroll 1
    for (int step = k_tiles.first * Shape::kKTileStages; step < end; ++step) {
      shared.empty[state.stage].wait(state.empty_parity());
      if (ptx::elect_one())
        load(ptx::shared_address(shared.stages) + state.stage * layout.bytes, step,
             shared.full[state.stage]);
      state.advance(layout.count);
    }
  };
  for_each_work<Shape>(p, [&](const WorkTile& work) {
    const int first = IsWeight ? work.tile.first_channel : work.tile.first_token;
    if constexpr (IsWeight != Shape::kTokensAreRows) {
      // The consumers need them as they start on the tile.
      if (IsWeight && p.product.w.normalizers != nullptr)
        ptx::prefetch_to_l1(
            p.product.w.normalizers +
            min_of<int64_t>(first + lane_index() * (kRows / kWarpSize), p.product.n - 1));
      if constexpr (Shape::kMayHaveHighLimbs) {
        for_each_stage(high_k_tiles(p, work.k_tiles),
                       [&](SharedAddress to, int step, ptx::Mbarrier& full) {
                         full.arrive_and_expect_tx(p.rows.bytes());
                         ptx::tma_load(to, p.high.x, {step * kRowBytes, first}, full);
                       });
      }
      p.rows.visit<Shape::kScheme, Shape::kStageK>(
          first, reuse,
          [&](const auto& load) TB_INLINE_LAMBDA { for_each_stage(work.k_tiles, load); });
    } else {
      const int own_columns = ptx::cluster_rank() * (layout.columns / kMaxCluster);
      const auto load_columns = [&](KTileRange k_tiles, const CUtensorMap& map) TB_INLINE_LAMBDA {
        for_each_stage(k_tiles, [&](SharedAddress stage, int step, ptx::Mbarrier& full) {
          const SharedAddress to = stage + layout.rows_bytes + own_columns * kRowBytes;
          const ptx::BoxOrigin at{step * kRowBytes, first + own_columns};
          full.arrive_and_expect_tx(layout.columns * kRowBytes);
          if (p.cluster == 1) return ptx::tma_load(to, map, at, full, reuse);
          ptx::tma_load_multicast(to, map, at, full, kMaxCluster, reuse);
        });
      };
      if constexpr (Shape::kMayHaveHighLimbs) {
        const bool is_all_of_k = high_k_tiles(p, {0, p.k_steps}).count == p.k_steps;
        load_columns(high_k_tiles(p, work.k_tiles), is_all_of_k ? p.columns : p.high.w);
      }
      load_columns(work.k_tiles, p.columns);
    }
    if constexpr (Shape::kHasStreamK && !IsWeight) {
      if (!p.scheduler.is_whole(work) && ptx::elect_one()) shared.handoff(work).announce_loads();
    }
  });
}

template <class Shape>
TB_DEVICE void load_epilogue_operands(const Params& p, SharedStorage<Shape>& shared,
                                      const Tile& tile, PipelineState& operands) {
  shared.operands_empty.wait(operands.empty_parity());
  operands.advance(1);
  shared.operands.fetch(p.product, tile, lane_index(), kWarpSize);
  shared.operands_full.arrive();
}

/// Hands a tile's subtiles to TMA. Each is free again once the next is on its way.
template <class Shape>
TB_DEVICE void store_subtiles(const Params& p, SharedStorage<Shape>& shared, const Tile& tile,
                              PipelineState& subtile, int& previous) {
  const int subtiles = ceil_div(stages_of<Shape>(p).columns, kSubtileColumns) * kConsumerWarpgroups;
  const int box = Shape::kHasAnyWidth ? p.out_box_tokens : kSubtileColumns;
  const CUtensorMap& out =
      tile.first_token < p.scheduler.last_first_token() ? p.out_before_last : p.out;
#pragma unroll 1
  for (int index = 0; index < subtiles; ++index) {
    const int2 corner = oriented<Shape>(index % kConsumerWarpgroups * kWarpgroupRows,
                                        index / kConsumerWarpgroups * kSubtileColumns);
    const int tokens = Shape::kHasAnyWidth ? min(kSubtileColumns, tile.tokens - corner.x) : box;
    shared.subtile_full[subtile.stage].wait(subtile.full_parity());
    if (ptx::elect_one()) {
      ptx::fence_async_proxy();
#pragma unroll 1
      for (int token = 0; token < tokens; token += box) {
        ptx::tma_store(out,
                       {2 * (tile.first_channel + corner.y), tile.first_token + corner.x + token},
                       ptx::shared_address(shared.subtiles[subtile.stage]) + token * kRowBytes);
      }
      ptx::tma_store_commit();
      ptx::tma_store_wait<1>();
      if (previous >= 0) shared.subtile_empty[previous].arrive();
    }
    previous = subtile.stage;
    subtile.advance(SharedStorage<Shape>::kSubtiles);
  }
}

/// The warp that asks for block scales runs ahead, so the epilogue's operands then fall to the
/// output warp.
template <class Mainloop, class Shape>
TB_DEVICE void produce(const Params& p, SharedStorage<Shape>& shared, int warp) {
  // A packed weight fills the pipeline while the primary grid finishes.
  if (warp != kWeightWarp || !p.product.weight_is_packed) ptx::wait_and_launch_dependents();
  if (warp == kWeightWarp) return load_tiles</*IsWeight=*/true>(p, shared);
  if (warp == kActivationWarp) return load_tiles</*IsWeight=*/false>(p, shared);
  PipelineState operands;
  if (warp == kScaleWarp) {
    PipelineState state;
    return for_each_work<Shape>(p, [&](const WorkTile& work) {
      if constexpr (Shape::kScaled) {
        typename Mainloop::ScaleLoader(p, work.tile).run(shared.scales, state);
      } else {
        load_epilogue_operands(p, shared, work.tile, operands);
      }
    });
  }
  PipelineState subtile;
  int previous = -1;
  for_each_work<Shape>(p, [&](const WorkTile& work) {
    if constexpr (Shape::kScaled) load_epilogue_operands(p, shared, work.tile, operands);
    if constexpr (Shape::kHasStreamK) {
      if (!p.scheduler.is_whole(work) &&
          !shared.handoff(work).draw_ticket(p.stream_k, p.scheduler.parts(work), p.cluster))
        return;
    }
    if (p.has_out_map) store_subtiles(p, shared, work.tile, subtile, previous);
  });
  ptx::tma_store_wait<0>();
}

/// For one thread of each warp. A warp initializes one mbarrier at a time, so all take a share.
template <class Shape>
TB_DEVICE void init_barriers(const Params& p, SharedStorage<Shape>& shared, int warp) {
  if (warp >= kWarpgroupWarps) {
#pragma unroll 1
    for (int stage = warp - kWarpgroupWarps; stage < stages_of<Shape>(p).count;
         stage += kConsumerWarps) {
      shared.full[stage].init(2);
      shared.empty[stage].init(kConsumerWarps * p.cluster);
    }
    if (const int i = kThreads / kWarpSize - 1 - warp; i < SharedStorage<Shape>::kSubtiles) {
      shared.subtile_full[i].init(kWarpgroupWarps);
      shared.subtile_empty[i].init(1);
    }
  } else if (warp == kWeightWarp) {
    p.rows.prefetch_tensor_maps();
    ptx::prefetch_tensor_map(p.columns);
  } else if (warp == kActivationWarp) {
    shared.operands_full.init(kWarpSize);
    shared.operands_empty.init(kConsumerWarps * kWarpSize);
    if (p.has_out_map) ptx::prefetch_tensor_map(p.out);
  } else if constexpr (Shape::kScaled) {
    if (p.scales.has_map) ptx::prefetch_tensor_map(p.scales.map);
    for (int stage = warp - kOutputWarp; stage < kScaleStages; stage += 2) {
      shared.scales.full[stage].init(1 + kWarpSize);
      shared.scales.empty[stage].init(kConsumerWarps * kWarpSize);
    }
  } else if (p.stream_k.counters != nullptr) {
    shared.handoffs[warp - kOutputWarp].init();
  }
  ptx::fence_barrier_init();
}

template <class Mainloop>
__global__ void __launch_bounds__(kThreads, 1) hopper_prefill(const __grid_constant__ Params p) {
  using Shape = typename Mainloop::Shape;
  auto& shared = *reinterpret_cast<SharedStorage<Shape>*>(shared_memory());
  const int warp = warp_index();

  if (ptx::elect_one()) init_barriers(p, shared, warp);
  if constexpr (Shape::kScaled) {
    if (!p.product.x.block_scale.present()) shared.scales.fill_with_ones(threadIdx.x, kThreads);
  }
  if constexpr (Shape::kScheme == Scheme::w4a8) shared.tables.fill(threadIdx.x, kThreads);
  if constexpr (Shape::kHasNf4Table) {
    if (p.product.w.is<Nf4>())
      Nf4Table<typename Mainloop::Element>::fill(shared.nf4_table(), kThreads);
  }
  p.cluster > 1 ? ptx::cluster_sync() : __syncthreads();

  if (warp < kWarpgroupWarps) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters<Shape>>();
    produce<Mainloop>(p, shared, warp);
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters<Shape>>();
    // All else that the consumers read comes through the producers, which wait.
    if (!p.product.weight_is_packed) ptx::wait_for_primary_grid();
    const int lane = lane_index();
    const SharedAddress released =
        lane < p.cluster ? ptx::map_to_cta(shared.empty[0].address(), lane) : 0;
    // The shuffle keeps that in a register: it is needed where there is no time to work it out.
    Consumer<Shape> consumer{p, shared, warp - kWarpgroupWarps,
                             __shfl_sync(kAllLanes, released, lane)};
    for_each_work<Shape>(p, [&](const WorkTile& work) { Mainloop::run(consumer, work); });
  }
  // No CTA may exit while the other can still arrive on its barriers.
  __syncwarp();
  if (p.cluster > 1) ptx::cluster_sync_relaxed();
}

template <class Mainloop>
void launch_prefill(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                    const Queue& queue, const HighLimbs& high = {}) {
  using Shape = typename Mainloop::Shape;
  static_assert(sizeof(SharedStorage<Shape>) <= kSm90SharedBytes);
  static_assert(offsetof(SharedStorage<Shape>, scales) % kSwizzlePeriod == 0);
  const Operand& row_operand = Shape::kTokensAreRows ? product.x : product.w;
  const Operand& column_operand = Shape::kTokensAreRows ? product.w : product.x;
  const int64_t rows = Shape::kTokensAreRows ? product.m : product.n;
  const int64_t columns = Shape::kTokensAreRows ? product.n : product.m;

  const Output& out = product.out;
  const int64_t out_stride = out.stride * size_of(out.dtype);
  const int64_t out_row_bytes = product.n * size_of(out.dtype);
  const bool has_out_map = out.dtype != DType::float32 && out.stride >= product.n &&
                           out_stride % kTensorMapAlignment == 0 &&
                           out_row_bytes % kTensorMapAlignment == 0 &&
                           is_aligned(out.data, kTensorMapAlignment);
  const int tile_columns = Shape::kTokensAreRows ? config.channels : config.tokens;
  const int out_box_tokens = std::gcd(config.tokens, kSubtileColumns);
  const TileScheduler scheduler(product, config, raster(Shape::kTokensAreRows), queue.target);
  const auto map_out = [&](int64_t tokens) {
    if (!has_out_map || tokens == 0) return CUtensorMap{};
    return tensor_map({out.data, tokens, out_row_bytes, out_stride}, {out_box_tokens, kRowBytes});
  };
  const Params params{
      .rows = {Shape::kScheme, row_operand, rows, product.k, kRows, Shape::kStageK},
      .columns = tensor_map(column_operand, columns, product.k,
                            {tile_columns / config.cluster, kRowBytes}),
      .out = map_out(product.m),
      .out_before_last = map_out(scheduler.last_first_token()),
      .scales = Shape::kScaled ? ScaleRoute(product) : ScaleRoute(),
      .high = high,
      .product = product,
      .scheduler = scheduler,
      .stream_k = start_stream_k(scheduler, scratch, queue),
      .stages = {tile_columns, weight_stage_bytes(Shape::kScheme, product.w, kRows, Shape::kStageK),
                 product.w.is<Nf4>() ? kNf4TableBytes : 0},
      .cluster = config.cluster,
      .k_steps = static_cast<int>(round_up(product.k, kTileK) / Shape::kStageK),
      .out_box_tokens = out_box_tokens,
      .has_out_map = has_out_map,
      .reads_weight_once = Shape::kTokensAreRows
                               ? scheduler.has_one_band() && config.stream_k == 0
                               : product.m <= config.tokens && (is_in_fragments(Shape::kScheme) ||
                                                                Shape::kScheme == Scheme::gguf),
      .has_token_factors = product.x.row_scale.present() || product.x.global_scale.present(),
      .has_channel_factors = product.w.row_scale.present() || product.w.global_scale.present(),
  };
  launch<hopper_prefill<Mainloop>>(
      {scheduler.ctas(), kThreads, sizeof(SharedStorage<Shape>), config.cluster}, params, queue);
}

/// `launch_prefill`, for INT8 with no block scales. The weight must not count as packed, so that
/// its loads wait for the number of high limbs.
void launch_with_high_limbs(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                            const Queue& queue, const HighLimbs& high);

/// A row of the table, but for `launch`.
template <Scheme S>
constexpr MatmulKernel describe_prefill(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_scheme<S>(name, purpose);
  kernel.needs = sm90_needs(S);
  kernel.accepts = [](const Matmul& product, const Target& target) {
    return accepts(S, product) &&
           (!target.batch_invariant || !candidates(S, product, target).empty());
  };
  kernel.suits = [](const Matmul& product, const Target& target) {
    return (S != Scheme::gguf || product.weight_is_packed) && outruns_decode(S, product, target);
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return choose(S, product, target);
  };
  kernel.candidates = [](const Matmul& product, const Target& target) {
    return candidates(S, product, target);
  };
  kernel.scratch_bytes = [](const Matmul&, const MatmulConfig& config, const Target& target) {
    return stream_k_bytes(config, target);
  };
  return kernel;
}

}  // namespace tightbit::cuda::prefill
