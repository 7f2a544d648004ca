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

#include "cuda/hopper/operand_feed.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/prefill_config.h"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/tensor_map.h"

namespace tightbit::cuda::prefill {

inline constexpr int kSummingWarps = kRows / kWarpRows;
inline constexpr int kThreads = kGroupThreads + kSummingWarps * kWarpSize;
inline constexpr int kTermThreads = kGroupThreads - kWarpSize;
inline constexpr int kFetchingRegisters = 40;
inline constexpr int kSummingRegisters = 232;

/// Outputs leave through slabs of 128-byte rows, which the copy engine drains in the background.
inline constexpr int kSlabColumns = kRowBytes / 2;
inline constexpr int kSlabMemory = 32 * 1024;

template <Source From, int Columns>
struct TileShape {
  static constexpr Source kSource = From;
  static constexpr bool kTokensAreRows = From == Source::direct;
  static constexpr int kColumns = Columns;
  /// A stage's share of K.
  static constexpr int kDepth = kRowBytes / activation_bytes(From);
};

struct Params {
  OperandFeed rows;
  CUtensorMap columns;
  CUtensorMap out;
  Matmul product;
  TileOrder order;
  int cluster;
  /// The stages that one tile takes, in whole depth blocks.
  int depth;
  /// Whether `out` is set. It is for 16-bit outputs with aligned rows.
  bool has_out_map;
};

template <class Shape>
struct Memory {
  static constexpr int kTokens = Shape::kTokensAreRows ? kRows : Shape::kColumns;
  static constexpr int kChannels = Shape::kTokensAreRows ? Shape::kColumns : kRows;
  static constexpr int kRowsBytes =
      round_up(weight_stage_bytes(Shape::kSource, kRows, Shape::kDepth), kTileAlignment);
  static constexpr int kStageBytes = kRowsBytes + Shape::kColumns * kRowBytes;
  static constexpr int kStages = 192 * 1024 / kStageBytes;

  uint8_t ring[kStages][kStageBytes];
  uint8_t slabs[kSlabMemory];
  EpilogueTerms<kTokens, kChannels> terms;
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];
  ptx::Barrier terms_full;
  ptx::Barrier terms_empty;
};

/// What a summing warp sees of its thread block, from tile to tile.
template <class Shape>
struct Summer {
  const Params& params;
  Memory<Shape>& memory;
  /// Among the summing warps.
  int warp;
  RingCursor ring;
  RingCursor terms;
  /// Counts this warp's slabs, which take turns in two buffers.
  int slabs_written = 0;

  /// Waits for the next stage, and returns its index.
  TB_DEVICE int acquire() {
    const int stage = ring.stage;
    memory.full[stage].wait(ring.full_parity());
    ring.advance(Memory<Shape>::kStages);
    return stage;
  }

  /// Tells the loader of each block in the cluster, as both write to this stage.
  TB_DEVICE void release(int stage) const {
    if constexpr (Shape::kSource == Source::direct) {
      // The way below branches, which slows the promotion of FP8 sums.
      if (lane_index() < params.cluster) memory.empty[stage].arrive_in_block(lane_index());
    } else {
      // A decoding kernel has no register for the lane's index.
      if (!ptx::elect_one()) return;
#pragma unroll
      for (int rank = 0; rank < kMaxCluster; ++rank) {
        if (rank == 0 || params.cluster > rank) memory.empty[stage].arrive_in_block(rank);
      }
    }
  }

  [[nodiscard]] TB_DEVICE SharedAddress rows(int stage) const {
    return ptx::shared_address(memory.ring[stage]);
  }
  [[nodiscard]] TB_DEVICE SharedAddress columns(int stage, int first_column) const {
    return rows(stage) + Memory<Shape>::kRowsBytes + first_column * kRowBytes;
  }

  /// Turns sums into output values, in place.
  template <int Count>
  TB_DEVICE void finish(float (&sums)[Count]) {
    memory.terms_full.wait(terms.full_parity());
    terms.advance(1);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto [token, channel] = place(i);
      sums[i] = memory.terms.finish(sums[i], token, channel);
    }
    __syncwarp();
    if (lane_index() == 0) memory.terms_empty.arrive();
  }

  /// For outputs that the copy engine cannot write. The warp's part of the slab memory turns them
  /// into [token][channel], 64 columns at a time, so that its stores are contiguous.
  template <int Count>
  TB_DEVICE void store_directly(const float (&values)[Count], const Tile& tile) const {
    constexpr int kPiece = kWarpRows * kSlabColumns;
    constexpr int kPitch = Shape::kTokensAreRows ? kSlabColumns : kWarpRows;
    static_assert(kSummingWarps * kPiece * sizeof(float) == kSlabMemory);
    float* piece = reinterpret_cast<float*>(memory.slabs) + warp * kPiece;
    const auto spread = [](uint32_t index) { return index ^ (index / max_of(kPitch, 32) % 4 * 8); };
#pragma unroll
    for (int first = 0; first < Count; first += kSlabColumns / 2) {
#pragma unroll
      for (int i = 0; i < kSlabColumns / 2; ++i) {
        const int2 at = oriented(sum_row(i), sum_column(i));
        piece[spread(at.x * kPitch + at.y)] = values[first + i];
      }
      __syncwarp();
      const int2 corner = oriented(warp * kWarpRows, 2 * first);
#pragma unroll 2
      for (uint32_t index = lane_index(); index < kPiece; index += kWarpSize) {
        store_output(params.product, tile.first_token + corner.x + index / kPitch,
                     tile.first_channel + corner.y + index % kPitch, piece[spread(index)]);
      }
      __syncwarp();
    }
  }

  /// A row and a column as a token and a channel.
  TB_DEVICE static int2 oriented(int row, int column) {
    return Shape::kTokensAreRows ? int2{row, column} : int2{column, row};
  }

  /// The token and the channel of sums[i], within the tile.
  [[nodiscard]] TB_DEVICE int2 place(int i) const {
    return oriented(warp * kWarpRows + sum_row(i), sum_column(i));
  }
};

/// The four 8 x 8 matrices of 16-bit outputs in the 16 columns that start at values[first].
template <int Count>
TB_DEVICE void narrow_matrices(const float (&values)[Count], int first, DType dtype,
                               uint32_t (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = narrow_pair(dtype, values[first + 2 * i], values[first + 2 * i + 1]);
  }
}

template <class Shape, class Body>
TB_DEVICE void for_each_tile(const Params& p, const Body& body) {
  const int rank = ptx::cluster_rank();
  const uint32_t clusters = gridDim.x / p.cluster;
  for (uint32_t index = blockIdx.x / p.cluster; index < p.order.count(); index += clusters) {
    const TileIndex at = p.order.at(index, rank);
    const int row = at.row * kRows;
    const int column = at.column * Shape::kColumns;
    body(Shape::kTokensAreRows ? Tile{row, column, kRows, Shape::kColumns}
                               : Tile{column, row, Shape::kColumns, kRows});
  }
}

template <class Shape>
TB_DEVICE void load_tiles(const Params& p, Memory<Shape>& memory) {
  using Layout = Memory<Shape>;
  const int own_columns = ptx::cluster_rank() * (Shape::kColumns / kMaxCluster);
  RingCursor ring;
  for_each_tile<Shape>(p, [&](const Tile& tile) {
    const int row = Shape::kTokensAreRows ? tile.first_token : tile.first_channel;
    const int column = Shape::kTokensAreRows ? tile.first_channel : tile.first_token;
    for (int step = 0; step < p.depth; ++step, ring.advance(Layout::kStages)) {
      ptx::Barrier& full = memory.full[ring.stage];
      const SharedAddress rows = ptx::shared_address(memory.ring[ring.stage]);
      const SharedAddress columns = rows + Layout::kRowsBytes + own_columns * kRowBytes;
      const ptx::BoxOrigin columns_at{step * kRowBytes, column + own_columns};
      memory.empty[ring.stage].wait(ring.empty_parity());
      full.arrive_expecting(p.rows.bytes() + Shape::kColumns * kRowBytes);
      p.rows.load<Shape::kSource, Shape::kDepth>(rows, step, row, full, ptx::evict_normally());
      if (p.cluster == 1) {
        ptx::load_box(columns, p.columns, columns_at, full);
      } else {
        ptx::broadcast_box(columns, p.columns, columns_at, full, kMaxCluster);
      }
    }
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
  extern __shared__ __align__(kTileAlignment) uint8_t bytes[];
  auto& memory = *reinterpret_cast<Memory<Shape>*>(bytes);
  const int warp = warp_index();

  if (warp == 0 && ptx::elect_one()) {
    p.rows.prefetch_maps();
    ptx::prefetch_map(p.columns);
    for (int stage = 0; stage < Memory<Shape>::kStages; ++stage) {
      memory.full[stage].init(1);
      memory.empty[stage].init(kSummingWarps * p.cluster);
    }
    memory.terms_full.init(kTermThreads);
    memory.terms_empty.init(kSummingWarps);
    ptx::publish_barriers();
  }
  ptx::sync_cluster();
  ptx::follow_predecessor();

  if (warp < kGroupWarps) {
    ptx::shrink_registers<kFetchingRegisters>();
    if (warp > 0) {
      fetch_terms(p, memory);
    } else if (ptx::elect_one()) {
      load_tiles(p, memory);
    }
  } else {
    ptx::grow_registers<kSummingRegisters>();
    Summer<Shape> summer{p, memory, warp - kGroupWarps};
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
  };
  const int64_t clusters =
      clamped<int64_t>(queue.target.processors / config.cluster, 1, params.order.count());
  launch<hopper_prefill<Main>>(
      {clusters * config.cluster, kThreads, sizeof(Memory<Shape>), config.cluster}, params, queue);
}

}  // namespace tightbit::cuda::prefill
