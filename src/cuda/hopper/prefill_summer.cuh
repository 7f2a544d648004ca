// A prefill kernel's parameters and shared memory, and the summing warps' view of them: stages come
// in from the ring, and outputs leave through slabs.
#pragma once

#include "cuda/hopper/operand_feed.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/prefill_config.h"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/tensor_map.h"
#include "cuda/weights/quads.cuh"

namespace tightbit::cuda::prefill {

inline constexpr int kSummingWarps = kRows / kWarpRows;
inline constexpr int kThreads = kGroupThreads + kSummingWarps * kWarpSize;
inline constexpr int kTermThreads = kGroupThreads - kWarpSize;

/// For each thread. Two sets of partial sums beside decoded weights need all that can be had.
TB_HD constexpr int summing_registers(Source source) { return source == Source::quads ? 240 : 232; }
TB_HD constexpr int fetching_registers(Source source) {
  constexpr int kAtLaunch = 168;
  return kAtLaunch - 2 * (summing_registers(source) - kAtLaunch);
}

/// Outputs leave through slabs of 128-byte rows, which the copy engine drains in the background.
inline constexpr int kSlabColumns = kRowBytes / 2;
inline constexpr int kSlabMemory = 32 * 1024;
inline constexpr int kSlabSums = kSlabColumns / 2;
/// A lane's share of a slab: for each 16 columns, four 8 x 8 matrices of 16-bit outputs.
using SlabWords = uint32_t[kSlabColumns / 16][4];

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
  bool has_token_factors;
  bool has_channel_factors;
  /// The depth blocks that share a block scale.
  SmallDivisor x_scale_blocks;
  SmallDivisor w_scale_blocks;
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
  TablesOf<Shape::kSource> tables;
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
  /// The first `empty` barrier of the block that this lane tells, or zero.
  SharedAddress released;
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
    if (released != 0) ptx::Barrier::arrive_at(released + stage * sizeof(ptx::Barrier));
  }

  [[nodiscard]] TB_DEVICE SharedAddress rows(int stage) const {
    return ptx::shared_address(memory.ring[stage]);
  }
  [[nodiscard]] TB_DEVICE StageTile tile_at(uint32_t stage, uint32_t offset) const {
    return {rows(0), stage, Memory<Shape>::kStageBytes, offset};
  }
  [[nodiscard]] TB_DEVICE StageTile columns(int stage, int first_column) const {
    return tile_at(stage, Memory<Shape>::kRowsBytes + first_column * kRowBytes);
  }

  /// Turns sums into outputs, 64 columns at a time, so that each slab is on its way while the next
  /// is worked out. `sums_of(first, values)` gives a lane's sums there, and `store_slab(words,
  /// first_column)` takes its outputs as 16-bit matrices.
  template <class SumsOf, class StoreSlab>
  TB_DEVICE void write(const Tile& tile, const SumsOf& sums_of, const StoreSlab& store_slab) {
    constexpr int kSums = Shape::kColumns / 2;
    memory.terms_full.wait(terms.full_parity());
    terms.advance(1);
#pragma unroll
    for (int first = 0; first < kSums; first += kSlabSums) {
      float values[kSlabSums];
      sums_of(first, values);
      apply_terms(values, first);
      if (first + kSlabSums == kSums) memory.terms_empty.arrive();
      if (__builtin_expect(params.has_out_map, 1)) {
        SlabWords words;
        if (params.product.out.dtype == DType::bfloat16) {
          narrow<BFloat16>(values, words);
        } else {
          narrow<Float16>(values, words);
        }
        store_slab(words, 2 * first);
      } else {
        store_directly(values, 2 * first, tile);
      }
    }
  }

  /// The steps of `finish_sum`. The tensor cores are idle meanwhile, so those that would change
  /// nothing are left out.
  TB_DEVICE void apply_terms(float (&values)[kSlabSums], int first) const {
    const auto& of_tile = memory.terms;
    if (params.has_token_factors) {
#pragma unroll
      for (int i = 0; i < kSlabSums; ++i) values[i] *= of_tile.token_factor[place(first + i).x];
    }
    if (params.has_channel_factors) {
#pragma unroll
      for (int i = 0; i < kSlabSums; ++i) values[i] *= of_tile.channel_factor[place(first + i).y];
    }
    if (params.product.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kSlabSums; ++i) values[i] += of_tile.bias[place(first + i).y];
    }
  }

  template <class Half>
  TB_DEVICE static void narrow(const float (&values)[kSlabSums], SlabWords& words) {
#pragma unroll
    for (int i = 0; i < kSlabSums / 2; ++i)
      words[i / 4][i % 4] = ptx::narrow_pair<Half>(values[2 * i], values[2 * i + 1]);
  }

  /// For outputs that the copy engine cannot write. The warp's part of the slab memory turns them
  /// into [token][channel], so that its stores are contiguous.
  TB_DEVICE void store_directly(const float (&values)[kSlabSums], int first_column,
                                const Tile& tile) const {
    constexpr int kPiece = kWarpRows * kSlabColumns;
    constexpr int kPitch = Shape::kTokensAreRows ? kSlabColumns : kWarpRows;
    static_assert(kSummingWarps * kPiece * sizeof(float) == kSlabMemory);
    float* piece = reinterpret_cast<float*>(memory.slabs) + warp * kPiece;
    const int lane = ptx::fresh_lane_index();
    const auto spread = [](uint32_t index) { return index ^ (index / max_of(kPitch, 32) % 4 * 8); };
#pragma unroll
    for (int i = 0; i < kSlabSums; ++i) {
      const int2 at = oriented(sum_row(i, lane), sum_column(i, lane));
      piece[spread(at.x * kPitch + at.y)] = values[i];
    }
    __syncwarp();
    const int2 corner = oriented(warp * kWarpRows, first_column);
#pragma unroll 2
    for (uint32_t index = lane; index < kPiece; index += kWarpSize) {
      store_output(params.product, tile.first_token + corner.x + index / kPitch,
                   tile.first_channel + corner.y + index % kPitch, piece[spread(index)]);
    }
    __syncwarp();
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

template <int Count>
TB_DEVICE void copy_slab(const float (&sums)[Count], int first, float (&values)[kSlabSums]) {
#pragma unroll
  for (int i = 0; i < kSlabSums; ++i) values[i] = sums[first + i];
}

}  // namespace tightbit::cuda::prefill
