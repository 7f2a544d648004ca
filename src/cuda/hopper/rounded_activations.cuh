// A few tokens, which a thread block of the decode kernel quantizes for itself, to save a launch.
// The bytes and scales are those that `quantize` gives.
//
// It takes its share of K a stretch at a time, while the ring fills. A stretch lies in shared
// memory as
//
//   codes [piece of 16 columns][token][16] | scales [depth block][Tokens] | largest [Tokens]
//
// The tensor cores read `Tokens` rows of each piece, and so run on into the next pieces. What they
// make of those rows is never stored.
//
// Four neighbouring threads share one token's depth block. The next fours have the other tokens,
// and then the next depth block, so a thread stays with one token.
#pragma once

#include "cuda/convert/codec.cuh"
#include "cuda/hopper/decode_config.h"
#include "cuda/hopper/pipeline.cuh"

namespace tightbit::cuda::decode {

template <class F, int Tokens>
class RoundedActivations {
 public:
  /// The first `threads` of the block do the work, together.
  TB_DEVICE RoundedActivations(const Matmul& product, const RoundedLayout& layout, uint8_t* memory,
                               int threads)
      : product_(product), layout_(layout), memory_(memory), threads_(threads) {}

  /// Goes before a barrier, and that before `measure`.
  TB_DEVICE void prepare() const {
    if (threadIdx.x < Tokens) largest()[threadIdx.x] = 0;
  }

  /// The largest magnitude under this thread's scale, if that is dynamic and spans all of K. Where
  /// the layout has several `measurers`, this is a barrier for the whole cluster.
  [[nodiscard]] TB_DEVICE float measure(DepthRange share) const {
    if (layout_.measurers == 0) return 0.0F;
    const DepthRange range = layout_.measurers > 1 ? share : DepthRange(product_.k, 0, 1);
    uint32_t bits = 0;
    visit_half([&]<class Float>(Float) {
      for_each_quarter(range.first, range.count, [&](int, const Quarter& floats) {
        bits = max(bits, magnitude_bits(largest_magnitude<Float>(floats)));
      });
    });
    for (int distance = kWarpSize / 2; distance >= kSharers << layout_.token_bits; distance /= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    bits = largest_of_sharers(bits);
    uint32_t* entry = largest() + (product_.x.row_scale.block_rows == 1 ? token() : 0);
    if (sharer() == 0 && lane_index() < kSharers << layout_.token_bits) atomicMax(entry, bits);

    if (layout_.measurers == 1) {
      sync();
      return float_of(*entry);
    }
    ptx::sync_cluster();
    for (int rank = sharer(); rank < layout_.measurers; rank += kSharers)
      bits = max(bits, *static_cast<const uint32_t*>(__cluster_map_shared_rank(entry, rank)));
    return float_of(largest_of_sharers(bits));
  }

  /// Quantizes `count` depth blocks from the `first`, once all have done with the last stretch.
  /// Leaves each token's factor for the epilogue.
  TB_DEVICE void round(const Encoder& encoder, int first, int count, float measured,
                       float* factors) const {
    visit_half(
        [&]<class Float>(Float) { round_from<Float>(encoder, first, count, measured, factors); });
    ptx::publish_to_copy_engine();
    sync();
  }

  TB_DEVICE void sync() const { ptx::sync_group(1, threads_); }

  /// Of the stretch's `index`th depth block.
  [[nodiscard]] TB_DEVICE Pieces codes(int index) const {
    return {ptx::shared_address(memory_) + index * kBlockPieces * layout_.piece_bytes,
            layout_.piece_bytes};
  }
  [[nodiscard]] TB_DEVICE float* scales(int index) const {
    return reinterpret_cast<float*>(memory_ + layout_.scales) + index * Tokens;
  }

 private:
  static constexpr int kBlockPieces = kDepthBlock / kPieceBytes;
  static constexpr int kSharers = 4;
  /// The columns from one of a thread's chunks to its next.
  static constexpr int kChunkStep = kSharers * kChunk;
  static constexpr int kQuarterChunks = kDepthBlock / kChunkStep;
  using Quarter = Chunk<uint16_t>[kQuarterChunks];

  [[nodiscard]] TB_DEVICE static int sharer() { return threadIdx.x % kSharers; }
  [[nodiscard]] TB_DEVICE int token() const {
    return threadIdx.x / kSharers & ((1 << layout_.token_bits) - 1);
  }
  [[nodiscard]] TB_DEVICE static uint32_t largest_of_sharers(uint32_t bits) {
#pragma unroll
    for (int distance = 1; distance < kSharers; distance *= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    return bits;
  }

  /// The bits of each token's largest magnitude.
  [[nodiscard]] TB_DEVICE uint32_t* largest() const {
    return reinterpret_cast<uint32_t*>(memory_ + layout_.largest);
  }

  template <class Visitor>
  TB_DEVICE void visit_half(const Visitor& visitor) const {
    if (product_.rounding.dtype == DType::bfloat16) return visitor(BFloat16{});
    visitor(Float16{});
  }

  /// Calls `body(index, floats)` for this thread's part of `count` depth blocks, from the `first`.
  /// A whole warp calls it together, so `index` may pass `count`. Zeros stand in for what is not
  /// there.
  template <class Body>
  TB_DEVICE void for_each_quarter(int first, int count, const Body& body) const {
    constexpr int kInFlight = 2;
    const int step = threads_ / kSharers >> layout_.token_bits;
    const int in_warp = lane_index() / kSharers >> layout_.token_bits;
    const auto* row =
        reinterpret_cast<const Chunk<uint16_t>*>(product_.x.data + token() * product_.x.stride) +
        first * (kDepthBlock / kChunk) + sharer();
    const int columns =
        min(count * kDepthBlock, static_cast<int>(product_.k) - first * kDepthBlock);
    const int end = token() < product_.m ? columns - sharer() * kChunk : 0;
#pragma unroll 1
    for (int start = warp_index() * (kWarpSize / kSharers) >> layout_.token_bits; start < count;
         start += kInFlight * step) {
      Quarter floats[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int index = start + in_warp + i * step;
        const Chunk<uint16_t>* from = row + index * (kDepthBlock / kChunk);
#pragma unroll
        for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
          if (index * kDepthBlock + chunk * kChunkStep < end)
            floats[i][chunk] = from[chunk * kSharers];
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (start + i * step < count) body(start + in_warp + i * step, floats[i]);
      }
    }
  }

  template <class Float>
  TB_DEVICE void round_from(const Encoder& encoder, int first, int count, float measured,
                            float* factors) const {
    const bool by_blocks = product_.x.block_scale.present();
    const bool has_token = token() < product_.m;
    const auto scaling_for = [](float largest) { return choose_scaling<F>({0.0F, largest}, {}); };
    Scaling scaling{1.0F};
    if (layout_.measurers > 0) scaling = scaling_for(measured);
    if (!product_.rounding.is_dynamic && has_token)
      scaling.scale = product_.x.row_scale.at({0, token(), 0}, 1.0F);
    if (has_token && threadIdx.x == token() * kSharers) factors[token()] = scaling.scale;
    if (!product_.rounding.is_dynamic) scaling.scale = Encode::divisor(scaling.scale, 1.0F);

    uint8_t* const own = memory_ + sharer() * kChunk / kPieceBytes * layout_.piece_bytes +
                         token() * kPieceBytes + sharer() * kChunk % kPieceBytes;
    for_each_quarter(first, count, [&](int index, const Quarter& floats) {
      float largest = measured;
      if (layout_.measurers == 0) largest = largest_magnitude<Float>(floats);
      if (by_blocks) {
        largest = float_of(largest_of_sharers(magnitude_bits(largest)));
        scaling = scaling_for(largest);
      }
      if (index >= count || !has_token) return;
      if (by_blocks && sharer() == 0) scales(index)[token()] = scaling.scale;
      const auto at = [&](int chunk) -> CodeChunk& {
        const int piece = index * kBlockPieces + chunk * kChunkStep / kPieceBytes;
        return *reinterpret_cast<CodeChunk*>(own + piece * layout_.piece_bytes);
      };
      encoder.encode<Float>(FormatList<F>{}, floats, scaling, largest,
                            [&](int chunk, const CodeChunk& codes) { at(chunk) = codes; });
      // Under some scales, the zeros beyond K encode as NaN.
      const int left = static_cast<int>(product_.k) - (first + index) * kDepthBlock;
      if (left >= kDepthBlock) return;
      for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
        if (chunk * kChunkStep + sharer() * kChunk >= left) at(chunk) = {};
      }
    });
  }

  const Matmul& product_;
  const RoundedLayout& layout_;
  uint8_t* memory_;
  int threads_;
};

}  // namespace tightbit::cuda::decode
