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

  /// Each lane has one depth block of a round. A short round repeats its last.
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

/// A summing lane's scales through one tile. It reads them a depth block ahead: the tensor cores
/// leave too little time for a load and the products that wait for it.
template <int Parts>
class ScaleReader {
 public:
  /// The lane's two tokens are `token` and the eighth after it.
  TB_DEVICE ScaleReader(const ScaleRoute& route, ScaleRounds<Parts>& rounds, RingCursor& held,
                        int token)
      : route_(route),
        rounds_(rounds),
        held_(held),
        // The shuffle keeps it in a register.
        token_byte_(__shfl_sync(kAllLanes, route.token_byte(token), lane_index())) {
    enter_round();
    load();
  }

  /// Gives the next depth block's factors, for each token in each part.
  TB_DEVICE void next(float (&factors)[Parts][2], bool is_last) {
#pragma unroll
    for (int i = 0; i < 2 * Parts; ++i)
      factors[i / 2][i % 2] = float_of(of_weight_[i / 2]) * float_of(of_x_[i % 2]);
    if (__builtin_expect(++block_ == kRoundBlocks, 0)) {
      block_ = 0;
      if (!is_last) {
        leave_round();
        enter_round();
      }
    }
    load();
  }

  TB_DEVICE void leave_round() {
    rounds_.empty[held_.stage].arrive();
    held_.advance(kHeldRounds);
  }

 private:
  TB_DEVICE void enter_round() {
    rounds_.full[held_.stage].wait(held_.full_parity());
    x_round_ = ptx::shared_address(rounds_.of_x[held_.stage]);
    weight_round_ = ptx::shared_address(rounds_.of_weight[held_.stage]);
  }

  TB_DEVICE void load() {
    const uint32_t byte = token_byte_ ^ (block_ * route_.block_bytes);
    of_x_[0] = ptx::load_shared<uint32_t>(x_round_ + byte);
    of_x_[1] = ptx::load_shared<uint32_t>(x_round_ + route_.eight_tokens + byte);
    ptx::load_shared_words(of_weight_, weight_round_ + block_ * Parts * kScaleBytes);
  }

  const ScaleRoute& route_;
  ScaleRounds<Parts>& rounds_;
  RingCursor& held_;
  uint32_t token_byte_;
  SharedAddress x_round_ = 0;
  SharedAddress weight_round_ = 0;
  /// The next depth block within its round, and the bits of its scales.
  uint32_t block_ = 0;
  uint32_t of_x_[2];
  uint32_t of_weight_[Parts];
};

}  // namespace tightbit::cuda::prefill
