// The warp that gives each stage of the 8-bit prefill kernel its block scales.
//
// The tensor cores' operands take nearly all of shared memory's bandwidth, and each line that a
// load touches takes a cycle from them. So the scales are read in rounds of four depth blocks, by
// four lanes that have the same tokens. A summing lane then finds all that it needs in one load.
#pragma once

#include "cuda/hopper/prefill_memory.cuh"
#include "cuda/matmul/block_scales.cuh"

namespace tightbit::cuda::prefill {

/// Whether the scales are the same for all of a part's channels, and for one token or all of a
/// tile's.
inline bool can_feed_scales(const Matmul& product) {
  const auto are_shared = [](const ScaleTable& table, int rows, bool tiles_are_aligned) {
    return table.block_rows == ScaleTable::kUndivided ||
           (tiles_are_aligned && table.block_rows % rows == 0);
  };
  const ScaleTable& x = product.x.block_scale;
  return (x.block_rows == 1 || are_shared(x, kRows, product.m % kRows == 0)) &&
         are_shared(product.w.block_scale, kScaledChannels, true);
}

template <class Shape>
class ScaleFeed {
 public:
  TB_DEVICE ScaleFeed(const Params& params, const Tile& tile) : p_(params) {
    const Matmul& product = params.product;
    const int token = tile.first_token + pair();
    x_ = first_block_scale(product.x.block_scale, token, product.m);
    tokens_ = x_ == nullptr ? 0 : static_cast<int>(product.m) - token;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      w_[part] = first_block_scale(product.w.block_scale,
                                   tile.first_channel + part * kScaledChannels, product.n);
    }
  }

  /// A narrow tile's stages pass too quickly to wait for a load, but it leaves the registers to
  /// read a round ahead.
  TB_DEVICE void run(Memory<Shape>& memory, RingCursor& ring) const {
    constexpr bool kReadsAhead = kParts == 1;
    Round next;
    if constexpr (kReadsAhead) next = read(0);
#pragma unroll 1
    for (int first = 0; first < p_.depth; first += kRoundBlocks) {
      Round round = kReadsAhead ? next : read(first);
      if constexpr (kReadsAhead) next = read(first + kRoundBlocks);
#pragma unroll 1
      for (int index = 0; index < min(kRoundBlocks, p_.depth - first); ++index) {
        memory.empty[ring.stage].wait(ring.empty_parity());
        if (index == turn()) {
          write(round, memory.scales[ring.stage]);
          memory.full[ring.stage].arrive();
        }
        __syncwarp();
        ring.advance(Memory<Shape>::kStages);
      }
    }
  }

 private:
  static constexpr int kParts = Shape::kParts;
  static constexpr int kRoundBlocks = kWarpSize / kWarpTokenPairs;

  /// This lane's depth block of a round. An operand without block scales has ones.
  struct Round {
    float of_part[kParts];
    float of_token[kSummingWarps][2];
  };

  TB_DEVICE static int pair() { return lane_index() / kRoundBlocks; }
  TB_DEVICE static int turn() { return lane_index() % kRoundBlocks; }

  [[nodiscard]] TB_DEVICE Round read(int first) const {
    const ScaleTable& x = p_.product.x.block_scale;
    const uint32_t block = min(first + turn(), p_.depth - 1);
    const int64_t w_offset =
        p_.w_scale_blocks.divide(block) * p_.product.w.block_scale.strides.column;
    const int64_t step = x.block_rows == 1 ? kWarpTokenPairs * x.strides.row : 0;
    const float* of_token = x_ + p_.x_scale_blocks.divide(block) * x.strides.column;
    Round round;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      round.of_part[part] = w_[0] == nullptr ? 1.0F : w_[part][w_offset];
#pragma unroll
    for (int i = 0; i < 2 * kSummingWarps; ++i, of_token += step)
      round.of_token[i / 2][i % 2] = i * kWarpTokenPairs < tokens_ ? *of_token : 1.0F;
    return round;
  }

  TB_DEVICE static void write(Round& round, LaneScales<kParts>* scales) {
#pragma unroll
    for (int warp = 0; warp < kSummingWarps; ++warp) {
      // Left to itself the compiler works out all the products ahead, and spills them.
      ptx::pin(round.of_token[warp]);
      LaneScales<kParts> products;
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i)
        products.of_part[i / 2][i % 2] = round.of_part[i / 2] * round.of_token[warp][i % 2];
      scales[warp * kWarpTokenPairs + pair()] = products;
    }
  }

  const Params& p_;
  const float* x_;
  const float* w_[kParts];
  /// From this lane's first to the last, if they have scales.
  int tokens_;
};

}  // namespace tightbit::cuda::prefill
