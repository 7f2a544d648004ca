// The two ends of the block scales' way through the 8-bit prefill kernel: the warp that asks for
// each round, and the summing lanes that read it.
//
// The summing warps have no cycle to spare. Each instruction of the other warp takes one from them,
// and so does each line that it touches, while the copy engine's work is free.
#pragma once

#include "cuda/hopper/prefill_memory.cuh"
#include "cuda/matmul/block_scales.cuh"

namespace tightbit::cuda::prefill {

template <class Shape>
class ScaleFeed {
 public:
  TB_DEVICE ScaleFeed(const Params& params, const Tile& tile)
      : p_(params), route_(params.scales), x_(params.product.x.block_scale), tile_(tile) {}

  /// Each lane has one depth block of a round. Lanes beyond a short round copy its last block.
  TB_DEVICE void run(ScaleRounds<Shape::kParts>& rounds, RingCursor& held) const {
    const ScaleTable& w = p_.product.w.block_scale;
    const int own_block = lane_index() % kRoundBlocks;
    const int part = lane_index() / kRoundBlocks;
    const float* of_part =
        first_block_scale(w, tile_.first_channel + part * kScaledChannels, p_.product.n);
#pragma unroll 1
    for (int first = 0; first < p_.depth; first += kRoundBlocks, held.advance(kHeldRounds)) {
      ptx::Barrier& full = rounds.full[held.stage];
      float* const of_x = rounds.of_x[held.stage];
      const int block = min(first + own_block, p_.depth - 1);
      rounds.empty[held.stage].wait(held.empty_parity());
      if (ptx::elect_one()) {
        full.arrive_expecting(route_.has_map ? sizeof(rounds.of_x[0]) : 0);
        if (route_.has_map) ptx::load_box(ptx::shared_address(of_x), route_.map, box(first), full);
      }
      if (!route_.has_map && x_.present()) {
        if (route_.by_tokens) {
          copy_by_tokens(block, of_x);
        } else {
          copy_by_blocks(first, of_x);
        }
      }
      if (w.present() && part < Shape::kParts) {
        ptx::copy_async(&rounds.of_weight[held.stage][own_block * Shape::kParts + part],
                        of_part + route_.weight_blocks.divide(block) * w.strides.column);
      }
      full.arrive_after_copies();
    }
  }

 private:
  [[nodiscard]] TB_DEVICE ptx::BoxOrigin box(int first) const {
    if (route_.by_tokens) return {first * kScaleBytes, tile_.first_token};
    return {tile_.first_token * kScaleBytes / kPlainBoxElement, first};
  }

  /// Four tokens at a time, in a tile that has all its tokens.
  TB_DEVICE void copy_by_tokens(int block, float* to) const {
    constexpr int kTokens = kWarpSize / kRoundBlocks;
    const int lane = lane_index();
    const float* from = static_cast<const float*>(x_.data) + route_.x_blocks.divide(block) +
                        (tile_.first_token + lane / kRoundBlocks) * x_.strides.row;
#pragma unroll
    for (int i = 0; i < kRows / kTokens; ++i, from += kTokens * x_.strides.row)
      ptx::copy_async(to + i * kWarpSize + (lane ^ (i % 2 * kRoundBlocks / 2)), from);
  }

  /// Any table.
  TB_DEVICE void copy_by_blocks(int first, float* to) const {
    int64_t offsets[kRoundBlocks];
#pragma unroll
    for (int i = 0; i < kRoundBlocks; ++i)
      offsets[i] = route_.x_blocks.divide(min(first + i, p_.depth - 1)) * x_.strides.column;
#pragma unroll 1
    for (int token = lane_index(); token < kRows; token += kWarpSize) {
      const float* from = first_block_scale(x_, tile_.first_token + token, p_.product.m);
#pragma unroll
      for (int i = 0; i < kRoundBlocks; ++i)
        ptx::copy_async(to + i * kRows + token, from + offsets[i]);
    }
  }

  const Params& p_;
  const ScaleRoute& route_;
  const ScaleTable& x_;
  Tile tile_;
};

/// A depth block's factors for a lane's two tokens, in each part of a tile.
template <int Parts>
struct BlockFactors {
  float of_part[Parts][2];
};

/// Calls `body(factors, is_last)` for each depth block of a tile, in a summing lane whose tokens
/// are `token` and the eighth after it.
///
/// The inner loop has no branch of its own and its addresses are ready a block ahead, so that the
/// loads go before the matrix instructions. Whatever comes after those holds up the sums.
template <bool WithWeight, int Parts, class Body>
TB_DEVICE void for_each_scaled_block(const Params& p, ScaleRounds<Parts>& rounds, RingCursor& held,
                                     int token, const Body& body) {
  const ScaleRoute& route = p.scales;
  // The shuffle keeps it in a register.
  const uint32_t token_byte = __shfl_sync(kAllLanes, route.token_byte(token), lane_index());
  int left = p.depth;
#pragma unroll 1
  while (left > 0) {
    const int round = held.stage;
    rounds.full[round].wait(held.full_parity());
    held.advance(kHeldRounds);
    const SharedAddress x_round = ptx::shared_address(rounds.of_x[round]);
    SharedAddress weight_at = ptx::shared_address(rounds.of_weight[round]);
    SharedAddress x_at[2] = {x_round + token_byte, x_round + token_byte + route.eight_tokens};
    uint32_t block_byte = 0;
    const int beyond_round = max(left - kRoundBlocks, 0);
#pragma unroll 1
    do {
      const uint32_t of_x[2] = {ptx::load_shared<uint32_t>(x_at[0]),
                                ptx::load_shared<uint32_t>(x_at[1])};
      uint32_t of_weight[Parts];
      if constexpr (WithWeight) ptx::load_shared_words(of_weight, weight_at);
      weight_at += Parts * kScaleBytes;
      block_byte += route.block_bytes;
      x_at[0] = x_round + (token_byte ^ block_byte);
      x_at[1] = x_at[0] + route.eight_tokens;
      ptx::pin(x_at);

      BlockFactors<Parts> factors;
#pragma unroll
      for (int i = 0; i < 2 * Parts; ++i) {
        float& factor = factors.of_part[i / 2][i % 2];
        factor = float_of(of_x[i % 2]);
        if constexpr (WithWeight) factor *= float_of(of_weight[i / 2]);
      }
      --left;
      body(factors, left <= 0);
    } while (left > beyond_round);
    rounds.empty[round].arrive();
  }
}

}  // namespace tightbit::cuda::prefill
