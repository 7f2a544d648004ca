// Hopper, many tokens: the frame that both prefill kernels fill in.
//
// One thread block stays on each multiprocessor and works through tiles. Its first warpgroup only
// fetches: warp 0 drives the copy engine, running ahead into the next tile, and the others get each
// tile's epilogue terms. The other two warpgroups take 64 of the tile's rows each.
//
// A stage of the ring is the rows' part, as their Source has it, then [kColumns x 128 bytes]. The
// two blocks of a cluster each load half of the columns' part, for both.
//
// A `Main` type supplies the rest:
//   Shape               a TileShape
//   kSlabTokens         the rows of a slab
//   run(summer, tile)   sums a warp's share of one tile, and writes it
#pragma once

#include "cuda/hopper/prefill_summer.cuh"

namespace tightbit::cuda::prefill {

template <class Shape>
TB_DEVICE Tile tile_at(const Params& p, uint32_t index) {
  const TileIndex at = p.order.at(index, ptx::cluster_rank());
  const int row = at.row * kRows;
  const int column = at.column * Shape::kColumns;
  return Shape::kTokensAreRows ? Tile{row, column, kRows, Shape::kColumns}
                               : Tile{column, row, Shape::kColumns, kRows};
}

template <class Shape, class Body>
TB_DEVICE void for_each_tile(const Params& p, const Body& body) {
  const uint32_t clusters = gridDim.x / p.cluster;
  for (uint32_t index = blockIdx.x / p.cluster; index < p.order.count(); index += clusters)
    body(tile_at<Shape>(p, index));
}

/// Starts the copies of one operand's part of a stage. The weight's go first.
template <bool IsWeight, class Shape>
TB_DEVICE void load(const Params& p, Memory<Shape>& memory, const Tile& tile, int step, int stage) {
  ptx::Barrier& full = memory.full[stage];
  const SharedAddress rows = ptx::shared_address(memory.ring[stage]);
  const int first = IsWeight ? tile.first_channel : tile.first_token;
  if constexpr (IsWeight) full.arrive_expecting(p.rows.bytes() + Shape::kColumns * kRowBytes);
  if constexpr (IsWeight != Shape::kTokensAreRows) {
    p.rows.load<Shape::kSource, Shape::kDepth>(rows, step, first, full, ptx::evict_normally());
  } else {
    const int own_columns = ptx::cluster_rank() * (Shape::kColumns / kMaxCluster);
    const SharedAddress columns = rows + Memory<Shape>::kRowsBytes + own_columns * kRowBytes;
    const ptx::BoxOrigin at{step * kRowBytes, first + own_columns};
    if (p.cluster == 1) return ptx::load_box(columns, p.columns, at, full);
    const bool is_read_once = IsWeight && p.order.has_one_band();
    ptx::broadcast_box(columns, p.columns, at, full, kMaxCluster,
                       is_read_once ? ptx::evict_first() : ptx::evict_normally());
  }
}

/// The stages that a packed weight fills while the kernel before this one finishes.
template <class Shape>
TB_DEVICE int early_steps(const Params& p) {
  return p.product.weight_is_packed ? min(Memory<Shape>::kStages, p.depth) : 0;
}

template <class Shape>
TB_DEVICE void load_early(const Params& p, Memory<Shape>& memory) {
  const Tile tile = tile_at<Shape>(p, blockIdx.x / p.cluster);
#pragma unroll 1
  for (int step = 0; step < early_steps<Shape>(p); ++step) {
    if (ptx::elect_one()) load</*IsWeight=*/true>(p, memory, tile, step, step);
  }
}

template <class Shape>
TB_DEVICE void load_tiles(const Params& p, Memory<Shape>& memory) {
  int loaded = early_steps<Shape>(p);
  RingCursor ring;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
    for (int step = 0; step < p.depth; ++step, ring.advance(Memory<Shape>::kStages)) {
      memory.empty[ring.stage].wait(ring.empty_parity());
      if (!ptx::elect_one()) continue;
      if (step >= loaded) load</*IsWeight=*/true>(p, memory, tile, step, ring.stage);
      load</*IsWeight=*/false>(p, memory, tile, step, ring.stage);
    }
    loaded = 0;
  });
}

template <class Shape>
TB_DEVICE void fetch_terms(const Params& p, Memory<Shape>& memory) {
  RingCursor terms;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
    memory.terms_empty.wait(terms.empty_parity());
    terms.advance(1);
    memory.terms.fetch(p.product, tile, threadIdx.x - kWarpSize, kTermThreads);
    memory.terms_full.arrive();
  });
}

template <class Main>
__global__ void __launch_bounds__(kThreads, 1) hopper_prefill(const __grid_constant__ Params p) {
  using Shape = typename Main::Shape;
  auto& memory = *reinterpret_cast<Memory<Shape>*>(shared_memory());
  const int warp = warp_index();

  if (warp == 0 && ptx::elect_one()) {
    p.rows.prefetch_maps();
    ptx::prefetch_map(p.columns);
    for (int stage = 0; stage < Memory<Shape>::kStages; ++stage) {
      memory.full[stage].init(1);
      memory.empty[stage].init(kSummingWarps * p.cluster);
    }
    memory.terms_full.init(kTermThreads);
    memory.terms_empty.init(kSummingWarps * kWarpSize);
    ptx::publish_barriers();
  }
  if constexpr (Shape::kSource == Source::quads) memory.tables.fill(threadIdx.x, kThreads);
  ptx::sync_cluster();
  if (warp == 0) load_early(p, memory);
  ptx::follow_predecessor();

  if (warp < kGroupWarps) {
    ptx::shrink_registers<fetching_registers(Shape::kSource)>();
    if (warp > 0) {
      fetch_terms(p, memory);
    } else {
      load_tiles(p, memory);
    }
  } else {
    ptx::grow_registers<summing_registers(Shape::kSource)>();
    const int lane = lane_index();
    const SharedAddress released =
        lane < p.cluster ? ptx::in_block(memory.empty[0].address(), lane) : 0;
    // The shuffle keeps that in a register: it is needed where there is no time to work it out.
    Summer<Shape> summer{p, memory, warp - kGroupWarps, __shfl_sync(kAllLanes, released, lane)};
    for_each_tile<Shape>(p, [&](const Tile& tile) { Main::run(summer, tile); });
    ptx::wait_for_store_sources<0>();
  }
  // No block may leave while the other can still arrive on its barriers.
  __syncwarp();
  ptx::meet_cluster();
}

template <class Main>
void launch_prefill(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  using Shape = typename Main::Shape;
  static_assert(sizeof(Memory<Shape>) <= kHopperSharedBytes);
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
                                      {Main::kSlabTokens, kRowBytes})
                         : CUtensorMap{},
      .product = product,
      .order = {rows, columns, Shape::kColumns, config.cluster},
      .cluster = config.cluster,
      .depth = static_cast<int>(round_up(product.k, kDepthBlock) / Shape::kDepth),
      .has_out_map = has_out_map,
      .has_token_factors = product.x.row_scale.present() || product.x.global_scale.present(),
      .has_channel_factors = product.w.row_scale.present() || product.w.global_scale.present(),
      .x_scale_blocks = SmallDivisor(product.x.block_scale.block_columns / kDepthBlock),
      .w_scale_blocks = SmallDivisor(product.w.block_scale.block_columns / kDepthBlock),
  };
  const int64_t clusters =
      clamped<int64_t>(queue.target.processors / config.cluster, 1, params.order.count());
  launch<hopper_prefill<Main>>(
      {clusters * config.cluster, kThreads, sizeof(Memory<Shape>), config.cluster}, params, queue);
}

}  // namespace tightbit::cuda::prefill
