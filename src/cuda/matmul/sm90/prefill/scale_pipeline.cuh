// The two ends of the pipeline of block scales in the W8A8 prefill kernel: the producer warp that
// fills each stage, and the consumer lanes that read it.
//
// The consumers have no cycle to spare. Each instruction of the producer takes one from them, and
// so does each cache line that it touches, while TMA's work is free.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/prefill/shared_storage.cuh"

namespace tightbit::cuda::prefill {

template <class Shape>
class ScaleProducer {
 public:
  TB_DEVICE ScaleProducer(const Params& params, const Tile& tile)
      : p_(params), route_(params.scales), x_(params.product.x.block_scale), tile_(tile) {}

  /// Each lane has one K tile of a stage. Lanes beyond a short stage copy its last one.
  TB_DEVICE void run(ScaleStages<Shape::kParts>& stages, PipelineState& state) const {
    const ScaleTable& w = p_.product.w.block_scale;
    const int own_tile = lane_index() % kScaleStageTiles;
    const int part = lane_index() / kScaleStageTiles;
    const float* of_part =
        first_block_scale(w, tile_.first_channel + part * kScaledChannels, p_.product.n);
#pragma unroll 1
    for (int first = 0; first < p_.k_steps;
         first += kScaleStageTiles, state.advance(kScaleStages)) {
      ptx::Mbarrier& full = stages.full[state.stage];
      float* const of_x = stages.of_x[state.stage];
      const int k_tile = min(first + own_tile, p_.k_steps - 1);
      stages.empty[state.stage].wait(state.empty_parity());
      if (ptx::elect_one()) {
        full.arrive_and_expect_tx(route_.has_map ? sizeof(stages.of_x[0]) : 0);
        if (route_.has_map) ptx::tma_load(ptx::shared_address(of_x), route_.map, box(first), full);
      }
      if (!route_.has_map && x_.present()) {
        if (route_.by_tokens) {
          copy_by_tokens(k_tile, of_x);
        } else {
          copy_by_k_tiles(first, of_x);
        }
      }
      if (w.present() && part < Shape::kParts) {
        ptx::cp_async(&stages.of_weight[state.stage][own_tile * Shape::kParts + part],
                      of_part + route_.weight_tiles.divide(k_tile) * w.strides.column);
      }
      full.arrive_after_cp_async();
    }
  }

 private:
  [[nodiscard]] TB_DEVICE ptx::BoxOrigin box(int first) const {
    if (route_.by_tokens) return {first * kScaleBytes, tile_.first_token};
    return {tile_.first_token * kScaleBytes / kPlainBoxElement, first};
  }

  /// Four tokens at a time, in a tile that has all its tokens.
  TB_DEVICE void copy_by_tokens(int k_tile, float* to) const {
    constexpr int kTokens = kWarpSize / kScaleStageTiles;
    const int lane = lane_index();
    const float* from = static_cast<const float*>(x_.data) + route_.x_tiles.divide(k_tile) +
                        (tile_.first_token + lane / kScaleStageTiles) * x_.strides.row;
#pragma unroll
    for (int i = 0; i < kRows / kTokens; ++i, from += kTokens * x_.strides.row)
      ptx::cp_async(to + i * kWarpSize + (lane ^ (i % 2 * kScaleStageTiles / 2)), from);
  }

  /// Any table.
  TB_DEVICE void copy_by_k_tiles(int first, float* to) const {
    int64_t offsets[kScaleStageTiles];
#pragma unroll
    for (int i = 0; i < kScaleStageTiles; ++i)
      offsets[i] = route_.x_tiles.divide(min(first + i, p_.k_steps - 1)) * x_.strides.column;
#pragma unroll 1
    for (int token = lane_index(); token < kRows; token += kWarpSize) {
      const float* from = first_block_scale(x_, tile_.first_token + token, p_.product.m);
#pragma unroll
      for (int i = 0; i < kScaleStageTiles; ++i)
        ptx::cp_async(to + i * kRows + token, from + offsets[i]);
    }
  }

  const Params& p_;
  const ScaleRoute& route_;
  const ScaleTable& x_;
  Tile tile_;
};

/// A K tile's factors for a lane's two tokens, in each part of a tile.
template <int Parts>
struct KTileScales {
  float of_part[Parts][2];
};

/// Calls `body(factors, is_last)` for each K tile of a tile, in a consumer lane whose tokens
/// are `token` and the eighth after it.
///
/// The inner loop has no branch of its own and its addresses are ready a K tile ahead, so that the
/// loads go before the MMAs. Whatever comes after those holds up the promotion.
template <bool WithWeight, int Parts, class Body>
TB_DEVICE void for_each_scaled_k_tile(const Params& p, ScaleStages<Parts>& stages,
                                      PipelineState& state, int token, const Body& body) {
  const ScaleRoute& route = p.scales;
  // The shuffle keeps it in a register.
  const uint32_t token_byte = __shfl_sync(kAllLanes, route.token_byte(token), lane_index());
  int left = p.k_steps;
#pragma unroll 1
  while (left > 0) {
    const int stage = state.stage;
    stages.full[stage].wait(state.full_parity());
    state.advance(kScaleStages);
    const SharedAddress x_stage = ptx::shared_address(stages.of_x[stage]);
    SharedAddress weight_at = ptx::shared_address(stages.of_weight[stage]);
    SharedAddress x_at[2] = {x_stage + token_byte, x_stage + token_byte + route.eight_tokens};
    uint32_t k_tile_byte = 0;
    const int beyond_stage = max(left - kScaleStageTiles, 0);
#pragma unroll 1
    do {
      const uint32_t of_x[2] = {ptx::load_shared<uint32_t>(x_at[0]),
                                ptx::load_shared<uint32_t>(x_at[1])};
      uint32_t of_weight[Parts];
      if constexpr (WithWeight) ptx::load_shared_words(of_weight, weight_at);
      weight_at += Parts * kScaleBytes;
      k_tile_byte += route.k_tile_bytes;
      x_at[0] = x_stage + (token_byte ^ k_tile_byte);
      x_at[1] = x_at[0] + route.eight_tokens;
      ptx::fence_operands(x_at);

      KTileScales<Parts> factors;
#pragma unroll
      for (int i = 0; i < 2 * Parts; ++i) {
        float& factor = factors.of_part[i / 2][i % 2];
        factor = float_of(of_x[i % 2]);
        if constexpr (WithWeight) factor *= float_of(of_weight[i / 2]);
      }
      --left;
      body(factors, left <= 0);
    } while (left > beyond_stage);
    stages.empty[stage].arrive();
  }
}

}  // namespace tightbit::cuda::prefill
