// A few tokens, which a thread block of the decode kernel quantizes for itself, to save a launch.
// The bytes and scales are those that `quantize` gives.
//
// The block takes its share of K a stretch at a time. Four neighbouring threads share one token's
// depth block. The next fours have the other tokens, and then the next depth block, until the
// threads run out: that is a stretch.
//
// A load of x queues behind all the weight that the ring has asked for. So each thread asks for its
// floats a whole stretch before it needs them, and holds them in registers.
//
// A stretch lies in shared memory as
//
//   codes [piece of 16 columns][token][16] | scales [depth block][Tokens] | largest [Tokens]
//
// The tensor cores read `Tokens` rows of each piece, and so run on into the next pieces. What they
// make of those rows is never stored.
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

  /// Goes before a barrier, and that before `start`.
  TB_DEVICE void prepare() const {
    if (threadIdx.x < Tokens) largest()[threadIdx.x] = 0;
  }

  /// Asks for the first stretch of a share of K, and finds any scale that spans all of K. Leaves
  /// each token's factor for the epilogue. Where the layout has several `measurers`, this is a
  /// barrier for the whole cluster.
  TB_DEVICE void start(DepthRange share, int peer, float* factors) {
    const int end = share.first + share.count;
    block_ = (layout_.holds_row ? 0 : share.first) + (threadIdx.x / kSharers >> layout_.token_bits);
    load(block_, layout_.holds_row ? ceil_div(columns(), kDepthBlock) : end, held_);
    if (layout_.measurers > 0) {
      measured_ = largest_of_all(measure(peer, end));
      scale_ = scale_for(measured_);
    }
    // An INT8 token that is not finite keeps the NaN scale that the search gave it.
    if (!product_.rounding.is_dynamic && has_token() && is_finite(measured_))
      scale_ = product_.x.row_scale.at({0, token(), 0}, 1.0F);
    if (has_token() && threadIdx.x == token() * kSharers) factors[token()] = scale_;
    if (!product_.rounding.is_dynamic) scale_ = Encode::divisor(scale_, 1.0F);
  }

  /// Quantizes the stretch that starts at depth block `first`, and asks for the next. The share
  /// stops at `end`.
  TB_DEVICE void round(const Encoder& encoder, int first, int end) {
    visit_half([&]<class Float>(Float) { encode<Float>(encoder, first, end); });
    ptx::publish_to_copy_engine();
    sync();
    block_ += layout_.stretch;
    load(block_, end, held_);
  }

  /// All must have done with one stretch before the next is rounded.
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
  /// The columns from one of a thread's chunks to its next.
  static constexpr int kChunkStep = kSharers * kChunk;
  static constexpr int kQuarterChunks = kDepthBlock / kChunkStep;
  using Quarter = Chunk<uint16_t>[kQuarterChunks];

  [[nodiscard]] TB_DEVICE static int sharer() { return threadIdx.x % kSharers; }
  [[nodiscard]] TB_DEVICE int token() const {
    return threadIdx.x / kSharers & ((1 << layout_.token_bits) - 1);
  }
  [[nodiscard]] TB_DEVICE bool has_token() const { return token() < static_cast<int>(product_.m); }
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
    if (product_.rounding.dtype == DType::bfloat16) return visitor(BFloat16{});
    visitor(Float16{});
  }

  /// This thread's part of a depth block. Zeros stand in for what is not there, and for the blocks
  /// from `end` on.
  TB_DEVICE void load(int block, int end, Quarter& floats) const {
    const auto* from =
        reinterpret_cast<const Chunk<uint16_t>*>(product_.x.data + token() * product_.x.stride) +
        block * (kDepthBlock / kChunk) + sharer();
    const int left =
        has_token() && block < end ? columns() - block * kDepthBlock - sharer() * kChunk : 0;
#pragma unroll
    for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
      floats[chunk] = {};
      if (chunk * kChunkStep < left) floats[chunk] = from[chunk * kSharers];
    }
  }

  /// The bits of the largest magnitude in what this thread holds, and in its part of the later
  /// stretches. Every peer holds the first stretch anyway, and the rest go to them in turn.
  [[nodiscard]] TB_DEVICE uint32_t measure(int peer, int end) const {
    int block = block_ + (1 + peer) * layout_.stretch;
    Quarter floats;
    load(block, end, floats);
    uint32_t bits = 0;
    visit_half([&]<class Float>(Float) {
      bits = magnitude_bits(largest_magnitude<Float>(held_));
#pragma unroll 1
      while (block < end) {
        bits = max(bits, magnitude_bits(largest_magnitude<Float>(floats)));
        block += layout_.peers * layout_.stretch;
        load(block, end, floats);
      }
    });
    return bits;
  }

  /// The largest of those, over all the threads that have this thread's scale.
  [[nodiscard]] TB_DEVICE float largest_of_all(uint32_t bits) const {
    for (int distance = kWarpSize / 2; distance >= kSharers << layout_.token_bits; distance /= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    bits = largest_of_sharers(bits);
    const bool by_token = product_.x.row_scale.block_rows == 1 || !product_.rounding.is_dynamic;
    uint32_t* entry = largest() + (by_token ? token() : 0);
    if (sharer() == 0 && lane_index() < kSharers << layout_.token_bits) atomicMax(entry, bits);

    if (layout_.measurers == 1) {
      sync();
      return float_of(*entry);
    }
    ptx::sync_cluster();
#pragma unroll
    for (int first = 0; first < kMaxCluster; first += kSharers) {
      const int rank = first + sharer();
      if (rank < layout_.measurers)
        bits = max(bits, *static_cast<const uint32_t*>(__cluster_map_shared_rank(entry, rank)));
    }
    return float_of(largest_of_sharers(bits));
  }

  template <class Float>
  TB_DEVICE void encode(const Encoder& encoder, int first, int end) const {
    const bool by_blocks = product_.x.block_scale.present();
    float largest = measured_;
    float scale = scale_;
    if (layout_.measurers == 0) largest = largest_magnitude<Float>(held_);
    if (by_blocks) {
      largest = float_of(largest_of_sharers(magnitude_bits(largest)));
      scale = scale_for(largest);
    }
    if (block_ < first || block_ >= end || !has_token()) return;
    const int index = block_ - first;
    if (by_blocks && sharer() == 0) scales(index)[token()] = scale;

    const int byte = sharer() * kChunk;
    uint8_t* const own = memory_ + token() * kPieceBytes + byte % kPieceBytes +
                         (index * kBlockPieces + byte / kPieceBytes) * layout_.piece_bytes;
    const auto at = [&](int chunk) -> CodeChunk& {
      const int piece = chunk * kChunkStep / kPieceBytes;
      return *reinterpret_cast<CodeChunk*>(own + piece * layout_.piece_bytes);
    };
    encoder.encode<Float>(FormatList<F>{}, held_, {scale}, largest,
                          [&](int chunk, const CodeChunk& codes) { at(chunk) = codes; });
    // Under some scales, the zeros beyond K encode as NaN.
    const int left = columns() - block_ * kDepthBlock;
    if (left >= kDepthBlock) return;
    for (int chunk = 0; chunk < kQuarterChunks; ++chunk) {
      if (chunk * kChunkStep + byte >= left) at(chunk) = {};
    }
  }

  const Matmul& product_;
  const RoundedLayout& layout_;
  uint8_t* memory_;
  int threads_;
  /// This thread's depth block in the next stretch, and its floats there.
  int block_ = 0;
  Quarter held_;
  /// Where a scale spans all of K: the largest magnitude under it, if it was sought, and itself.
  float measured_ = 0.0F;
  float scale_ = 1.0F;
};

}  // namespace tightbit::cuda::decode
