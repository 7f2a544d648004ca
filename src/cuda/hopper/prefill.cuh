// Hopper, many tokens: the frame that both prefill kernels fill in.
//
// One thread block stays on each multiprocessor and works through tiles. Two warpgroups sum 64 of
// the tile's rows each, and the four warps before them serve those two. They load the weight, load
// x, drain the slabs, and fetch the epilogue's terms or the block scales. The loaders run ahead
// into the next tile.
//
// A stage of the ring is the rows' part, as their Source has it, then [kColumns x 128 bytes]. The
// two blocks of a cluster each load half of the columns' part, for both.
//
// A `Main` type supplies the rest:
//   Shape               a TileShape
//   run(summer, tile)   sums a warp's share of one tile, and writes it
//   Feed                if the shape is scaled, its ScaleFeed
#pragma once

#include "cuda/hopper/prefill_summer.cuh"

namespace tightbit::cuda::prefill {

inline constexpr int kThreads = kGroupThreads + kSummingWarps * kWarpSize;

enum ServingWarp : int { kWeightWarp, kActivationWarp, kOutputWarp, kScaleWarp };

/// For each thread. Two sets of partial sums beside decoded weights need all that can be had, and
/// block scales need some left for the warp that feeds them.
template <class Shape>
inline constexpr int kSummingRegisters = [] {
  if (Shape::kScaled) return 224;
  return Shape::kSource == Source::quads ? 240 : 232;
}();
inline constexpr int kRegistersAtLaunch = 168;
template <class Shape>
inline constexpr int kServingRegisters =
    kRegistersAtLaunch - kSummingGroups * (kSummingRegisters<Shape> - kRegistersAtLaunch);

template <class Shape>
TB_DEVICE Tile tile_at(const Params& p, uint32_t index) {
  const TileIndex at = p.order.at(index, ptx::cluster_rank());
  const auto [token_tile, channel_tile] = oriented<Shape>(at.row, at.column);
  constexpr int kTokens = Memory<Shape>::kTokens;
  constexpr int kChannels = Memory<Shape>::kChannels;
  return {first_token_of(token_tile, kTokens, p.product.m), channel_tile * kChannels, kTokens,
          kChannels};
}

template <class Shape, class Body>
TB_DEVICE void for_each_tile(const Params& p, const Body& body) {
  const uint32_t clusters = gridDim.x / p.cluster;
  for (uint32_t index = blockIdx.x / p.cluster; index < p.order.count(); index += clusters)
    body(tile_at<Shape>(p, index));
}

/// Starts the copies of one operand's part of a stage.
template <bool IsWeight, class Shape>
TB_DEVICE void load(const Params& p, Memory<Shape>& memory, const Tile& tile, int step, int stage) {
  ptx::Barrier& full = memory.full[stage];
  const SharedAddress rows = ptx::shared_address(memory.ring[stage]);
  const int first = IsWeight ? tile.first_channel : tile.first_token;
  if constexpr (IsWeight != Shape::kTokensAreRows) {
    full.arrive_expecting(p.rows.bytes());
    p.rows.load<Shape::kSource, Shape::kDepth>(rows, step, first, full, ptx::Reuse::likely);
  } else {
    full.arrive_expecting(Shape::kColumns * kRowBytes);
    const int own_columns = ptx::cluster_rank() * (Shape::kColumns / kMaxCluster);
    const SharedAddress columns = rows + Memory<Shape>::kRowsBytes + own_columns * kRowBytes;
    const ptx::BoxOrigin at{step * kRowBytes, first + own_columns};
    const auto reuse = IsWeight && p.order.has_one_band() ? ptx::Reuse::none : ptx::Reuse::likely;
    if (p.cluster == 1) return ptx::load_box(columns, p.columns, at, full, reuse);
    ptx::broadcast_box(columns, p.columns, at, full, kMaxCluster, reuse);
  }
}

template <bool IsWeight, class Shape>
TB_DEVICE void load_tiles(const Params& p, Memory<Shape>& memory) {
  RingCursor ring;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < p.depth; ++step, ring.advance(Memory<Shape>::kStages)) {
      memory.empty[ring.stage].wait(ring.empty_parity());
      if (ptx::elect_one()) load<IsWeight>(p, memory, tile, step, ring.stage);
    }
  });
}

template <class Shape>
TB_DEVICE void fetch_terms(const Params& p, Memory<Shape>& memory, const Tile& tile,
                           RingCursor& terms) {
  memory.terms_empty.wait(terms.empty_parity());
  terms.advance(1);
  memory.terms.fetch(p.product, tile, lane_index(), kWarpSize);
  memory.terms_full.arrive();
}

/// Hands a tile's slabs to the copy engine. Each is free again once the next is on its way.
template <class Shape>
TB_DEVICE void drain_slabs(const Params& p, Memory<Shape>& memory, const Tile& tile,
                           RingCursor& slab, int& previous) {
#pragma unroll 1
  for (int index = 0; index < Shape::kColumns / kSlabColumns * kSummingGroups; ++index) {
    const int2 corner =
        oriented<Shape>(index % kSummingGroups * kGroupRows, index / kSummingGroups * kSlabColumns);
    memory.slab_full[slab.stage].wait(slab.full_parity());
    if (ptx::elect_one()) {
      ptx::publish_to_copy_engine();
      ptx::store_box(p.out, {2 * (tile.first_channel + corner.y), tile.first_token + corner.x},
                     ptx::shared_address(memory.slabs[slab.stage]));
      ptx::wait_for_store_sources<1>();
      if (previous >= 0) memory.slab_empty[previous].arrive();
    }
    previous = slab.stage;
    slab.advance(Memory<Shape>::kSlabs);
  }
}

/// The warp that asks for block scales runs ahead, so the terms then fall to the one that drains
/// the slabs.
template <class Main, class Shape>
TB_DEVICE void serve(const Params& p, Memory<Shape>& memory, int warp) {
  // A packed weight fills the ring while the kernel before this one finishes.
  if (warp != kWeightWarp || !p.product.weight_is_packed) ptx::follow_predecessor();
  if (warp == kWeightWarp) return load_tiles</*IsWeight=*/true>(p, memory);
  if (warp == kActivationWarp) return load_tiles</*IsWeight=*/false>(p, memory);
  RingCursor terms;
  if (warp == kScaleWarp) {
    RingCursor round;
    return for_each_tile<Shape>(p, [&](const Tile& tile) {
      if constexpr (Shape::kScaled) {
        typename Main::Feed(p, tile).run(memory.scales, round);
      } else {
        fetch_terms(p, memory, tile, terms);
      }
    });
  }
  RingCursor slab;
  int previous = -1;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
    if constexpr (Shape::kScaled) fetch_terms(p, memory, tile, terms);
    if (p.has_out_map) drain_slabs(p, memory, tile, slab, previous);
  });
  ptx::wait_for_store_sources<0>();
}

template <class Shape>
TB_DEVICE void prepare_barriers(const Params& p, Memory<Shape>& memory) {
  const int lane = lane_index();
  if (lane < Memory<Shape>::kStages) {
    memory.full[lane].init(2);
    memory.empty[lane].init(kSummingWarps * p.cluster);
  }
  if constexpr (Shape::kScaled) {
    if (lane < kHeldRounds) {
      memory.scales.full[lane].init(1 + kWarpSize);
      memory.scales.empty[lane].init(kSummingWarps * kWarpSize);
    }
  }
  if (lane < Memory<Shape>::kSlabs) {
    memory.slab_full[lane].init(kGroupWarps);
    memory.slab_empty[lane].init(1);
  }
  if (lane == 0) {
    memory.terms_full.init(kWarpSize);
    memory.terms_empty.init(kSummingWarps * kWarpSize);
  }
  ptx::publish_barriers();
}

template <class Main>
__global__ void __launch_bounds__(kThreads, 1) hopper_prefill(const __grid_constant__ Params p) {
  using Shape = typename Main::Shape;
  auto& memory = *reinterpret_cast<Memory<Shape>*>(shared_memory());
  const int warp = warp_index();

  if (warp == kWeightWarp) prepare_barriers(p, memory);
  if (warp == kActivationWarp && ptx::elect_one()) {
    p.rows.prefetch_maps();
    ptx::prefetch_map(p.columns);
    if (p.has_out_map) ptx::prefetch_map(p.out);
    if (Shape::kScaled && p.scales.has_map) ptx::prefetch_map(p.scales.map);
  }
  if constexpr (Shape::kScaled) {
    if (!p.product.x.block_scale.present()) memory.scales.fill_with_ones(threadIdx.x, kThreads);
  }
  if constexpr (Shape::kSource == Source::quads) memory.tables.fill(threadIdx.x, kThreads);
  ptx::sync_cluster();

  if (warp < kGroupWarps) {
    ptx::shrink_registers<kServingRegisters<Shape>>();
    serve<Main>(p, memory, warp);
  } else {
    ptx::grow_registers<kSummingRegisters<Shape>>();
    ptx::follow_predecessor();
    const int lane = lane_index();
    const SharedAddress released =
        lane < p.cluster ? ptx::in_block(memory.empty[0].address(), lane) : 0;
    // The shuffle keeps that in a register: it is needed where there is no time to work it out.
    Summer<Shape> summer{p, memory, warp - kGroupWarps, __shfl_sync(kAllLanes, released, lane)};
    for_each_tile<Shape>(p, [&](const Tile& tile) { Main::run(summer, tile); });
  }
  // No block may leave while the other can still arrive on its barriers.
  __syncwarp();
  ptx::meet_cluster();
}

template <class Main>
void launch_prefill(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  using Shape = typename Main::Shape;
  static_assert(sizeof(Memory<Shape>) <= kHopperSharedBytes);
  static_assert(offsetof(Memory<Shape>, scales) % kSwizzlePeriod == 0);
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
      .rows = {row_operand, rows, product.k, kRows, Shape::kDepth},
      .columns = tensor_map(column_operand, columns, product.k,
                            {Shape::kColumns / config.cluster, kRowBytes}),
      .out = has_out_map ? tensor_map({out.data, product.m, out_row_bytes, out_stride},
                                      {kSlabColumns, kRowBytes})
                         : CUtensorMap{},
      .scales = Shape::kScaled ? ScaleRoute(product) : ScaleRoute(),
      .product = product,
      .order = {rows, columns, Shape::kColumns, config.cluster},
      .cluster = config.cluster,
      .depth = static_cast<int>(round_up(product.k, kDepthBlock) / Shape::kDepth),
      .has_out_map = has_out_map,
      .has_token_factors = product.x.row_scale.present() || product.x.global_scale.present(),
      .has_channel_factors = product.w.row_scale.present() || product.w.global_scale.present(),
  };
  const int64_t clusters =
      clamped<int64_t>(queue.target.processors / config.cluster, 1, params.order.count());
  launch<hopper_prefill<Main>>(
      {clusters * config.cluster, kThreads, sizeof(Memory<Shape>), config.cluster}, params, queue);
}

}  // namespace tightbit::cuda::prefill
