// The decode kernel's RMS norm: each CTA's consumers normalize a token or two for themselves, to
// save a launch. The values are those that `rms_norm` gives.
//
// A warp holds one segment of one token in registers. The tokens then stay in shared memory, whole:
//
//   sums [token][segment] | values [token][K, in whole K tiles, and 16 bytes of padding]
#pragma once

#include "cuda/fused/rows.cuh"
#include "cuda/matmul/sm90/decode/fused.h"
#include "cuda/matmul/sm90/pipeline.cuh"

namespace tightbit::cuda::decode {

class NormalizedTokens {
 public:
  static int bytes(const Matmul& product) {
    return static_cast<int>(kSumBytes + product.m * pitch(product));
  }

  TB_DEVICE NormalizedTokens(const Matmul& product, uint8_t* memory)
      : product_(product), memory_(memory) {}

  /// For all the consumer `threads`. It waits for the primary grid.
  template <class Float>
  TB_DEVICE void fill(const RowNorm& norm, int threads) const {
    const auto columns = static_cast<int>(product_.k);
    const int segments = ceil_div(columns, kNormSegment);
    const int warp = warp_index();
    const int token = warp / segments;
    const int first =
        (warp - token * segments) * kNormSegment + first_column(lane_index(), squares::kBlock);
    const bool has_token = token < product_.m;
    const auto* weight = static_cast<const uint16_t*>(norm.weight) + first;
    const auto* x =
        reinterpret_cast<const uint16_t*>(product_.x.data + token * product_.x.stride) + first;
    if (has_token && first < columns)
      ptx::prefetch_to_l2(weight + lane_index() % kQuad * (kChunkStep - kChunk));
    ptx::wait_for_primary_grid();

    FloatChunk<Float> held[kHeldChunks] = {};
    FloatChunk<Float> factors[kHeldChunks] = {};
    auto* sums = reinterpret_cast<float2*>(memory_);
    if (has_token) {
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i) {
        if (first + i * kChunkStep >= columns) continue;
        held[i] = *reinterpret_cast<const FloatChunk<Float>*>(x + i * kChunkStep);
        factors[i] = *reinterpret_cast<const FloatChunk<Float>*>(weight + i * kChunkStep);
      }
      Values values[kHeldChunks];
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i) widen<Float>(held[i], values[i]);
      const float2 sum{sum_squares_of_warp(values, 1.0F),
                       sum_squares_of_warp(values, InverseRms::kShrink)};
      if (lane_index() == 0) sums[warp] = sum;
    }
    ptx::named_barrier_sync(1, threads);

    if (has_token) {
      const float factor = norm.inverse_rms.factor([&](float shrink) {
        const auto at = [&](int i) {
          if (i >= segments) return 0.0F;
          return shrink == 1.0F ? sums[token * segments + i].x : sums[token * segments + i].y;
        };
        static_assert(kMaxNormSegments == 8);
        return ((at(0) + at(1)) + (at(2) + at(3))) + ((at(4) + at(5)) + (at(6) + at(7)));
      });
      auto* to = reinterpret_cast<uint16_t*>(memory_ + kSumBytes + token * pitch(product_)) + first;
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i) {
        Values values;
        Values of_weight;
        widen<Float>(held[i], values);
        widen<Float>(factors[i], of_weight);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) values[j] = norm.apply(values[j], factor, of_weight[j]);
        if (first < round_up(columns, kTileK))
          *reinterpret_cast<FloatChunk<Float>*>(to + i * kChunkStep) = narrow<Float>(values);
      }
    }
    ptx::named_barrier_sync(1, threads);
  }

  /// This lane's row for an `ldmatrix` of the first 32 columns. The last token stands in for those
  /// that do not exist.
  [[nodiscard]] TB_DEVICE SharedAddress own_row() const {
    const int token = min(lane_index() % 8, static_cast<int>(product_.m) - 1);
    return ptx::shared_address(memory_) + kSumBytes + token * pitch(product_) +
           lane_index() / 8 * sizeof(uint4);
  }

 private:
  static constexpr int kSumBytes = kMaxNormSegments * sizeof(float2);

  TB_HD static int pitch(const Matmul& product) {
    return 2 * round_up(static_cast<int>(product.k), kTileK) + sizeof(uint4);
  }

  const Matmul& product_;
  uint8_t* memory_;
};

}  // namespace tightbit::cuda::decode
