// The warp that gives each stage of the 8-bit prefill kernel its block scales, so that a summing
// lane finds all that it needs in one load.
//
// The summing warps have no cycle to spare, and each instruction here takes one from them. So does
// each line that a load touches. The scales are therefore read in rounds of four depth blocks, with
// one load for each row where their layout allows.
#pragma once

#include "cuda/hopper/prefill_memory.cuh"
#include "cuda/matmul/block_scales.cuh"

namespace tightbit::cuda::prefill {

inline constexpr int kRoundBlocks = 4;

/// Some rows of one operand's block scales. An operand that has none has ones.
template <int Rows>
class ScaleRows {
 public:
  struct Round {
    float of_row[Rows][kRoundBlocks];
  };

  /// `row_of(i)` is the `i`th of them, among the operand's `rows`.
  template <class RowOf>
  TB_DEVICE ScaleRows(const ScaleTable& table, int64_t rows, int depth, const RowOf& row_of)
      : table_(table),
        is_dense_(table.block_columns == kDepthBlock && table.strides.column == 1 &&
                  (depth | table.strides.row) % kRoundBlocks == 0 &&
                  is_aligned(table.data, sizeof(float4))) {
#pragma unroll
    for (int i = 0; i < Rows; ++i) first_[i] = first_block_scale(table, row_of(i), rows);
  }

  /// The round that starts at depth block `first`, of `depth`.
  [[nodiscard]] TB_DEVICE Round read(int first, int depth,
                                     const SmallDivisor& blocks_to_a_scale) const {
    Round round;
    if (is_dense_) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        const float4 loaded = *reinterpret_cast<const float4*>(first_[i] + first);
        memcpy(round.of_row[i], &loaded, sizeof(loaded));
      }
      return round;
    }
#pragma unroll
    for (int block = 0; block < kRoundBlocks; ++block) {
      const int64_t offset =
          blocks_to_a_scale.divide(min(first + block, depth - 1)) * table_.strides.column;
#pragma unroll
      for (int i = 0; i < Rows; ++i)
        round.of_row[i][block] = table_.present() ? first_[i][offset] : 1.0F;
    }
    return round;
  }

 private:
  const ScaleTable& table_;
  bool is_dense_;
  const float* first_[Rows];
};

template <class Shape>
class ScaleFeed {
 public:
  TB_DEVICE ScaleFeed(const Params& params, const Tile& tile)
      : p_(params),
        x_(params.product.x.block_scale, params.product.m, params.depth,
           [&](int i) {
             const int pair = pair_of(i / 2);
             return tile.first_token + pair / kWarpTokenPairs * kWarpRows + pair % kWarpTokenPairs +
                    i % 2 * kWarpTokenPairs;
           }),
        w_(params.product.w.block_scale, params.product.n, params.depth,
           [&](int part) { return tile.first_channel + part * kScaledChannels; }) {}

  /// A narrow tile's stages pass too quickly to wait for a load, but it leaves the registers to
  /// read a round ahead.
  TB_DEVICE void run(Memory<Shape>& memory, RingCursor& ring) const {
    constexpr bool kReadsAhead = kParts == 1;
    Round next;
    if constexpr (kReadsAhead) next = read(0);
#pragma unroll 1
    for (int first = 0; first < p_.depth; first += kRoundBlocks) {
      const Round round = kReadsAhead ? next : read(first);
      if (kReadsAhead && first + kRoundBlocks < p_.depth) next = read(first + kRoundBlocks);
#pragma unroll
      for (int block = 0; block < kRoundBlocks; ++block) {
        if (block > 0 && first + block == p_.depth) break;
        memory.scales.empty[ring.stage].wait(ring.empty_parity());
        write(round, block, memory.scales.of_stage[ring.stage]);
        memory.full[ring.stage].arrive();
        ring.advance(Memory<Shape>::kStages);
      }
    }
  }

 private:
  static constexpr int kParts = Shape::kParts;
  /// The pairs of tokens that fall to a lane.
  static constexpr int kPairs = kSummingWarps * kWarpTokenPairs / kWarpSize;

  struct Round {
    typename ScaleRows<2 * kPairs>::Round x;
    typename ScaleRows<kParts>::Round w;
  };

  TB_DEVICE static int pair_of(int index) { return index * kWarpSize + lane_index(); }

  [[nodiscard]] TB_DEVICE Round read(int first) const {
    return {x_.read(first, p_.depth, p_.x_scale_blocks),
            w_.read(first, p_.depth, p_.w_scale_blocks)};
  }

  TB_DEVICE static void write(const Round& round, int block, LaneScales<kParts>* scales) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      LaneScales<kParts> products;
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) {
        products.of_part[i / 2][i % 2] =
            round.w.of_row[i / 2][block] * round.x.of_row[2 * pair + i % 2][block];
      }
      scales[pair_of(pair)] = products;
    }
  }

  const Params& p_;
  ScaleRows<2 * kPairs> x_;
  ScaleRows<kParts> w_;
};

}  // namespace tightbit::cuda::prefill
