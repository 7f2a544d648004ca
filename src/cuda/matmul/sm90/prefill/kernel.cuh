// The prefill kernel: out[M, N] = x[M, K] * w[N, K].T for many tokens, on `wgmma` and TMA. It is
// persistent and warp-specialized, with two cooperative consumer warpgroups, so that the tensor
// cores never wait. One CTA stays on each SM, and takes tiles from the TileScheduler.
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
//   run(consumer, tile)   computes a warp's share of one tile, and writes it
//   ScaleLoader           if the shape is scaled, its ScaleProducer
#pragma once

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
TB_DEVICE void for_each_tile(const Params& p, const Body& body) {
  using Storage = SharedStorage<Shape>;
  p.scheduler.for_each_tile<Storage::kTokens, Storage::kChannels>(ptx::cluster_rank(), body);
}

/// Starts the copies of one operand's part of a stage.
template <bool IsWeight, class Shape>
TB_DEVICE void load(const Params& p, SharedStorage<Shape>& shared, const Tile& tile, int step,
                    int stage) {
  ptx::Mbarrier& full = shared.full[stage];
  const SharedAddress rows = ptx::shared_address(shared.stages[stage]);
  const int first = IsWeight ? tile.first_channel : tile.first_token;
  if constexpr (IsWeight != Shape::kTokensAreRows) {
    full.arrive_and_expect_tx(p.rows.bytes());
    p.rows.load<Shape::kScheme, Shape::kStageK>(rows, step, first, full, ptx::Reuse::likely);
  } else {
    full.arrive_and_expect_tx(Shape::kColumns * kRowBytes);
    const int own_columns = ptx::cluster_rank() * (Shape::kColumns / kMaxCluster);
    const SharedAddress columns = rows + SharedStorage<Shape>::kRowsBytes + own_columns * kRowBytes;
    const ptx::BoxOrigin at{step * kRowBytes, first + own_columns};
    const auto reuse =
        IsWeight && p.scheduler.has_one_band() ? ptx::Reuse::none : ptx::Reuse::likely;
    if (p.cluster == 1) return ptx::tma_load(columns, p.columns, at, full, reuse);
    ptx::tma_load_multicast(columns, p.columns, at, full, kMaxCluster, reuse);
  }
}

template <bool IsWeight, class Shape>
TB_DEVICE void load_tiles(const Params& p, SharedStorage<Shape>& shared) {
  PipelineState state;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < p.k_steps; ++step, state.advance(SharedStorage<Shape>::kStages)) {
      shared.empty[state.stage].wait(state.empty_parity());
      if (ptx::elect_one()) load<IsWeight>(p, shared, tile, step, state.stage);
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
#pragma unroll 1
  for (int index = 0; index < Shape::kColumns / kSubtileColumns * kConsumerWarpgroups; ++index) {
    const int2 corner = oriented<Shape>(index % kConsumerWarpgroups * kWarpgroupRows,
                                        index / kConsumerWarpgroups * kSubtileColumns);
    shared.subtile_full[subtile.stage].wait(subtile.full_parity());
    if (ptx::elect_one()) {
      ptx::fence_async_proxy();
      ptx::tma_store(p.out, {2 * (tile.first_channel + corner.y), tile.first_token + corner.x},
                     ptx::shared_address(shared.subtiles[subtile.stage]));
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
    return for_each_tile<Shape>(p, [&](const Tile& tile) {
      if constexpr (Shape::kScaled) {
        typename Mainloop::ScaleLoader(p, tile).run(shared.scales, state);
      } else {
        load_epilogue_operands(p, shared, tile, operands);
      }
    });
  }
  PipelineState subtile;
  int previous = -1;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
    if constexpr (Shape::kScaled) load_epilogue_operands(p, shared, tile, operands);
    if (p.has_out_map) store_subtiles(p, shared, tile, subtile, previous);
  });
  ptx::tma_store_wait<0>();
}

template <class Shape>
TB_DEVICE void init_barriers(const Params& p, SharedStorage<Shape>& shared) {
  const int lane = lane_index();
  if (lane < SharedStorage<Shape>::kStages) {
    shared.full[lane].init(2);
    shared.empty[lane].init(kConsumerWarps * p.cluster);
  }
  if constexpr (Shape::kScaled) {
    if (lane < kScaleStages) {
      shared.scales.full[lane].init(1 + kWarpSize);
      shared.scales.empty[lane].init(kConsumerWarps * kWarpSize);
    }
  }
  if (lane < SharedStorage<Shape>::kSubtiles) {
    shared.subtile_full[lane].init(kWarpgroupWarps);
    shared.subtile_empty[lane].init(1);
  }
  if (lane == 0) {
    shared.operands_full.init(kWarpSize);
    shared.operands_empty.init(kConsumerWarps * kWarpSize);
  }
  ptx::fence_barrier_init();
}

template <class Mainloop>
__global__ void __launch_bounds__(kThreads, 1) hopper_prefill(const __grid_constant__ Params p) {
  using Shape = typename Mainloop::Shape;
  auto& shared = *reinterpret_cast<SharedStorage<Shape>*>(shared_memory());
  const int warp = warp_index();

  if (warp == kWeightWarp) init_barriers(p, shared);
  if (warp == kActivationWarp && ptx::elect_one()) {
    p.rows.prefetch_tensor_maps();
    ptx::prefetch_tensor_map(p.columns);
    if (p.has_out_map) ptx::prefetch_tensor_map(p.out);
    if (Shape::kScaled && p.scales.has_map) ptx::prefetch_tensor_map(p.scales.map);
  }
  if constexpr (Shape::kScaled) {
    if (!p.product.x.block_scale.present()) shared.scales.fill_with_ones(threadIdx.x, kThreads);
  }
  if constexpr (Shape::kScheme == Scheme::w4a8) shared.tables.fill(threadIdx.x, kThreads);
  ptx::cluster_sync();

  if (warp < kWarpgroupWarps) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters<Shape>>();
    produce<Mainloop>(p, shared, warp);
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters<Shape>>();
    ptx::wait_and_launch_dependents();
    const int lane = lane_index();
    const SharedAddress released =
        lane < p.cluster ? ptx::map_to_cta(shared.empty[0].address(), lane) : 0;
    // The shuffle keeps that in a register: it is needed where there is no time to work it out.
    Consumer<Shape> consumer{p, shared, warp - kWarpgroupWarps,
                             __shfl_sync(kAllLanes, released, lane)};
    for_each_tile<Shape>(p, [&](const Tile& tile) { Mainloop::run(consumer, tile); });
  }
  // No CTA may exit while the other can still arrive on its barriers.
  __syncwarp();
  ptx::cluster_sync_relaxed();
}

template <class Mainloop>
void launch_prefill(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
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
  const Params params{
      .rows = {row_operand, rows, product.k, kRows, Shape::kStageK},
      .columns = tensor_map(column_operand, columns, product.k,
                            {Shape::kColumns / config.cluster, kRowBytes}),
      .out = has_out_map ? tensor_map({out.data, product.m, out_row_bytes, out_stride},
                                      {kSubtileColumns, kRowBytes})
                         : CUtensorMap{},
      .scales = Shape::kScaled ? ScaleRoute(product) : ScaleRoute(),
      .product = product,
      .scheduler = {product, config, raster(Shape::kTokensAreRows)},
      .cluster = config.cluster,
      .k_steps = static_cast<int>(round_up(product.k, kTileK) / Shape::kStageK),
      .has_out_map = has_out_map,
      .has_token_factors = product.x.row_scale.present() || product.x.global_scale.present(),
      .has_channel_factors = product.w.row_scale.present() || product.w.global_scale.present(),
  };
  const int64_t clusters = params.scheduler.persistent_clusters(queue.target);
  launch<hopper_prefill<Mainloop>>(
      {clusters * config.cluster, kThreads, sizeof(SharedStorage<Shape>), config.cluster}, params,
      queue);
}

}  // namespace tightbit::cuda::prefill
