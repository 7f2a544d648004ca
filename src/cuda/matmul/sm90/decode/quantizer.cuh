// Fused activation quantization for the decode kernel: each CTA's consumers quantize up to 16
// tokens for themselves, to save a launch. The codes and scales are those that `quantize` gives.
//
// They take the CTA's K tiles a chunk at a time. The threads are laid out as [K tile][token][4], so
// four of them share 128 values, and a chunk is as many K tiles as that covers. A load of x queues
// behind all the weight that the pipeline has asked for. So each thread prefetches its floats a
// whole chunk before it needs them, and holds them in registers.
//
// A chunk lies in shared memory as
//
//   codes [piece of 16 columns][token][16] | scales [K tile][Tokens] | amax [Tokens]
//
// `wgmma` reads `Tokens` rows of each piece, and so runs on into the next pieces. What it makes of
// those rows is never stored.
#pragma once

#include "cuda/convert/codec.cuh"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/pipeline.cuh"

namespace tightbit::cuda::decode {

/// Goes before a barrier, and that before the quantizer starts.
template <int Tokens>
TB_DEVICE void clear_amax(const QuantizerLayout& layout, uint8_t* memory) {
  if (threadIdx.x < Tokens) reinterpret_cast<uint32_t*>(memory + layout.largest)[threadIdx.x] = 0;
}

template <class F, int Tokens>
class ActivationQuantizer {
 public:
  /// The first `threads` of the CTA do the work, together.
  TB_DEVICE ActivationQuantizer(const Matmul& product, const QuantizerLayout& layout,
                                uint8_t* memory, int threads, int first_token)
      : product_(product),
        layout_(layout),
        memory_(memory),
        threads_(threads),
        first_token_(first_token) {}

  /// Asks for the first chunk of a share of K, and finds any scale that spans all of K. Leaves
  /// each token's factor for the epilogue. Where the layout has several `amax_ctas`, this is a
  /// barrier for the whole cluster.
  TB_DEVICE void start(KTileRange share, int tile_rank, float* factors) {
    const int end = share.end();
    k_tile_ =
        (layout_.holds_row ? 0 : share.first) + (threadIdx.x / kSharers >> layout_.token_bits);
    load(k_tile_, layout_.holds_row ? ceil_div(columns(), kTileK) : end, held_);
    if (layout_.amax_ctas > 0) {
      amax_ = reduce_amax(local_amax(tile_rank, end));
      scale_ = scale_for(amax_);
    }
    // An INT8 token that is not finite keeps the NaN scale that the search gave it.
    if (!product_.quantization.is_dynamic && has_token() && is_finite(amax_))
      scale_ = product_.x.row_scale.at({0, token(), 0}, 1.0F);
    if (has_token() && threadIdx.x == token() * kSharers) factors[token()] = scale_;
    if (!product_.quantization.is_dynamic) scale_ = Encode::divisor(scale_, 1.0F);
  }

  /// Quantizes the chunk that starts at K tile `first`, and asks for the next. The share
  /// stops at `end`.
  TB_DEVICE void quantize(const Encoder& encoder, int first, int end) {
    visit_half([&]<class Float>(Float) { encode<Float>(encoder, first, end); });
    ptx::fence_async_proxy();
    sync();
    k_tile_ += layout_.chunk_tiles;
    load(k_tile_, end, held_);
  }

  /// All must have done with one chunk before the next is quantized.
  TB_DEVICE void sync() const { ptx::named_barrier_sync(1, threads_); }

  /// Of the chunk's `index`th K tile.
  [[nodiscard]] TB_DEVICE Pieces codes(int index) const {
    return {ptx::shared_address(memory_) + index * kKTilePieces * layout_.piece_bytes,
            layout_.piece_bytes};
  }
  [[nodiscard]] TB_DEVICE float* scales(int index) const {
    return reinterpret_cast<float*>(memory_ + layout_.scales) + index * Tokens;
  }

 private:
  static constexpr int kKTilePieces = kTileK / kPieceBytes;
  /// The columns from one of a thread's 16-byte loads to its next.
  static constexpr int kVectorStep = kSharers * kChunk;
  static constexpr int kQuarterVectors = kTileK / kVectorStep;
  using Quarter = Chunk<uint16_t>[kQuarterVectors];

  [[nodiscard]] TB_DEVICE static int sharer() { return threadIdx.x % kSharers; }
  [[nodiscard]] TB_DEVICE int token() const {
    return threadIdx.x / kSharers & ((1 << layout_.token_bits) - 1);
  }
  [[nodiscard]] TB_DEVICE bool has_token() const {
    return first_token_ + token() < static_cast<int>(product_.m);
  }
  [[nodiscard]] TB_DEVICE int columns() const { return static_cast<int>(product_.k); }

  [[nodiscard]] TB_DEVICE static uint32_t largest_of_sharers(uint32_t bits) {
#pragma unroll
    for (int distance = 1; distance < kSharers; distance *= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    return bits;
  }
  [[nodiscard]] TB_DEVICE static float scale_for(float largest) {
    return choose_scaling<F>({0.0F, largest}, {}).scale;
  }

  /// The bits of each token's largest magnitude.
  [[nodiscard]] TB_DEVICE uint32_t* largest() const {
    return reinterpret_cast<uint32_t*>(memory_ + layout_.largest);
  }

  template <class Visitor>
  TB_DEVICE void visit_half(const Visitor& visitor) const {
    if (product_.quantization.dtype == DType::bfloat16) return visitor(BFloat16{});
    visitor(Float16{});
  }

  /// This thread's part of a K tile. Zeros stand in for what is not there, and for the K tiles from
  /// `end` on.
  TB_DEVICE void load(int k_tile, int end, Quarter& floats) const {
    const auto* from = reinterpret_cast<const Chunk<uint16_t>*>(
                           product_.x.data + (first_token_ + token()) * product_.x.stride) +
                       k_tile * (kTileK / kChunk) + sharer();
    const int left =
        has_token() && k_tile < end ? columns() - k_tile * kTileK - sharer() * kChunk : 0;
#pragma unroll
    for (int vector = 0; vector < kQuarterVectors; ++vector) {
      floats[vector] = {};
      if (vector * kVectorStep < left) floats[vector] = from[vector * kSharers];
    }
  }

  /// The bits of the largest magnitude in what this thread holds, and in its part of the later
  /// chunks. Each of the cluster's tiles holds the first chunk anyway, and the rest are dealt out.
  [[nodiscard]] TB_DEVICE uint32_t local_amax(int tile_rank, int end) const {
    int k_tile = k_tile_ + (1 + tile_rank) * layout_.chunk_tiles;
    Quarter floats;
    load(k_tile, end, floats);
    uint32_t bits = 0;
    visit_half([&]<class Float>(Float) {
      bits = magnitude_bits(largest_magnitude<Float>(held_));
#pragma unroll 1
      while (k_tile < end) {
        bits = max(bits, magnitude_bits(largest_magnitude<Float>(floats)));
        k_tile += layout_.cluster_tiles * layout_.chunk_tiles;
        load(k_tile, end, floats);
      }
    });
    return bits;
  }

  /// The largest of those, over all the threads that have this thread's scale.
  [[nodiscard]] TB_DEVICE float reduce_amax(uint32_t bits) const {
    for (int distance = kWarpSize / 2; distance >= kSharers << layout_.token_bits; distance /= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    bits = largest_of_sharers(bits);
    const bool by_token = product_.x.row_scale.block_rows == 1 || !product_.quantization.is_dynamic;
    uint32_t* entry = largest() + (by_token ? token() : 0);
    if (sharer() == 0 && lane_index() < kSharers << layout_.token_bits) atomicMax(entry, bits);

    if (layout_.amax_ctas == 1) {
      sync();
      return float_of(*entry);
    }
    ptx::cluster_sync();
#pragma unroll
    for (int first = 0; first < kMaxCluster; first += kSharers) {
      const int rank = first + sharer();
      if (rank < layout_.amax_ctas)
        bits = max(bits, *static_cast<const uint32_t*>(__cluster_map_shared_rank(entry, rank)));
    }
    return float_of(largest_of_sharers(bits));
  }

  template <class Float>
  TB_DEVICE void encode(const Encoder& encoder, int first, int end) const {
    const bool by_blocks = product_.x.block_scale.present();
    float largest = amax_;
    float scale = scale_;
    if (layout_.amax_ctas == 0) largest = largest_magnitude<Float>(held_);
    if (by_blocks) {
      largest = float_of(largest_of_sharers(magnitude_bits(largest)));
      scale = scale_for(largest);
    }
    if (k_tile_ < first || k_tile_ >= end || !has_token()) return;
    const int index = k_tile_ - first;
    if (by_blocks && sharer() == 0) scales(index)[token()] = scale;

    const int byte = sharer() * kChunk;
    uint8_t* const own = memory_ + token() * kPieceBytes + byte % kPieceBytes +
                         (index * kKTilePieces + byte / kPieceBytes) * layout_.piece_bytes;
    const auto at = [&](int vector) -> CodeChunk& {
      const int piece = vector * kVectorStep / kPieceBytes;
      return *reinterpret_cast<CodeChunk*>(own + piece * layout_.piece_bytes);
    };
    encoder.encode<Float>(FormatList<F>{}, held_, {scale}, largest,
                          [&](int vector, const CodeChunk& codes) { at(vector) = codes; });
    // Under some scales, the zeros beyond K encode as NaN.
    const int left = columns() - k_tile_ * kTileK;
    if (left >= kTileK) return;
    for (int vector = 0; vector < kQuarterVectors; ++vector) {
      if (vector * kVectorStep + byte >= left) at(vector) = {};
    }
  }

  const Matmul& product_;
  const QuantizerLayout& layout_;
  uint8_t* memory_;
  int threads_;
  int first_token_;
  /// This thread's K tile in the next chunk, and its floats there.
  int k_tile_ = 0;
  Quarter held_;
  /// Where a scale spans all of K: the largest magnitude under it, if it was sought, and itself.
  float amax_ = 0.0F;
  float scale_ = 1.0F;
};

}  // namespace tightbit::cuda::decode
