// A few tokens, which a thread block of the decode kernel quantizes for itself, to save a launch.
// The bytes and scales are those that `quantize` gives.
//
// They stay in shared memory for the block's whole share of K, as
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
  TB_DEVICE RoundedActivations(const Matmul& product, const RoundedLayout& layout, uint8_t* memory,
                               DepthRange depth)
      : product_(product), layout_(layout), memory_(memory), depth_(depth) {}

  /// Goes before a barrier, and that before `round`.
  TB_DEVICE void prepare() const {
    if (threadIdx.x < Tokens) largest()[threadIdx.x] = 0;
  }

  /// For the first `warps` warps together. Leaves each token's factor for the epilogue.
  TB_DEVICE void round(const Encoder& encoder, int warps, float* factors) const {
    if (product_.rounding.dtype == DType::bfloat16) {
      round_from<BFloat16>(encoder, warps, factors);
    } else {
      round_from<Float16>(encoder, warps, factors);
    }
    ptx::publish_to_copy_engine();
    ptx::sync_group(1, warps * kWarpSize);
  }

  [[nodiscard]] TB_DEVICE Pieces codes(int block) const {
    const int first = (block - depth_.first) * kBlockPieces;
    return {ptx::shared_address(memory_) + first * layout_.piece_bytes, layout_.piece_bytes};
  }

  [[nodiscard]] TB_DEVICE float* scales(int block) const {
    return reinterpret_cast<float*>(memory_ + layout_.scales) + (block - depth_.first) * Tokens;
  }

 private:
  static constexpr int kBlockPieces = kDepthBlock / kPieceBytes;
  static constexpr int kPieceChunks = kPieceBytes / kChunk;
  using Piece = Chunk<uint16_t>[kPieceChunks];

  /// The bits of each token's largest magnitude.
  [[nodiscard]] TB_DEVICE uint32_t* largest() const {
    return reinterpret_cast<uint32_t*>(memory_ + layout_.largest);
  }

  /// Calls `body(token, index, floats)` for `count` pieces of each token, from the `first`. A whole
  /// warp calls it together, for one token, so `index` may pass `count`. Zeros lie beyond K.
  template <int InFlight, class Body>
  TB_DEVICE void for_each_piece(int first, int count, int warps, const Body& body) const {
    const int tokens = static_cast<int>(product_.m);
    const int token_bits = kWarpSize - __clz(tokens - 1);
    const int runs = ceil_div(count, kWarpSize) << token_bits;
    const int loadable = min(count, static_cast<int>(product_.k / kPieceBytes) - first);
    const auto token_of = [&](int run) { return run & ((1 << token_bits) - 1); };
    const auto index_of = [&](int run) { return (run >> token_bits) * kWarpSize + lane_index(); };
#pragma unroll 1
    for (int start = warp_index(); start < runs; start += InFlight * warps) {
      Piece floats[InFlight] = {};
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const int run = start + i * warps;
        if (token_of(run) >= tokens || index_of(run) >= loadable) continue;
        const Piece& from = reinterpret_cast<const Piece*>(
            product_.x.data + token_of(run) * product_.x.stride)[first + index_of(run)];
#pragma unroll
        for (int chunk = 0; chunk < kPieceChunks; ++chunk) floats[i][chunk] = from[chunk];
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const int run = start + i * warps;
        if (run < runs && token_of(run) < tokens) body(token_of(run), index_of(run), floats[i]);
      }
    }
  }

  template <class Float>
  TB_DEVICE void round_from(const Encoder& encoder, int warps, float* factors) const {
    const bool is_dynamic = product_.rounding.is_dynamic;
    const bool by_blocks = product_.x.block_scale.present();
    const bool by_tokens = product_.x.row_scale.block_rows == 1;
    if (is_dynamic && !by_blocks) {
      const int all = static_cast<int>(product_.k / kPieceBytes);
      for_each_piece<4>(0, all, warps, [&](int token, int, const Piece& floats) {
        const uint32_t bits =
            __reduce_max_sync(kAllLanes, magnitude_bits(largest_magnitude<Float>(floats)));
        if (lane_index() == 0) atomicMax(largest() + (by_tokens ? token : 0), bits);
      });
      ptx::sync_group(1, warps * kWarpSize);
    }

    const int count = depth_.count * kBlockPieces;
    const auto encode = [&](int token, int index, const Piece& floats) {
      uint32_t bits = magnitude_bits(largest_magnitude<Float>(floats));
      if (by_blocks) {
#pragma unroll
        for (int distance = 1; distance < kBlockPieces; distance *= 2)
          bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
      } else if (is_dynamic) {
        bits = largest()[by_tokens ? token : 0];
      }
      if (index >= count) return;
      const Scaling scaling = is_dynamic ? choose_scaling<F>({0.0F, float_of(bits)}, {})
                                         : Scaling{product_.x.row_scale.at({0, token, 0}, 1.0F)};
      CodeChunk codes[kPieceChunks];
      encoder.encode<Float>(FormatList<F>{}, floats, scaling, float_of(bits),
                            [&](int chunk, const CodeChunk& encoded) { codes[chunk] = encoded; });
      const bool is_padding = (depth_.first * kBlockPieces + index) * kPieceBytes >= product_.k;
      *reinterpret_cast<uint4*>(memory_ + index * layout_.piece_bytes + token * kPieceBytes) =
          is_padding
              ? uint4{}
              : uint4{codes[0].words[0], codes[0].words[1], codes[1].words[0], codes[1].words[1]};
      if (by_blocks && index % kBlockPieces == 0)
        scales(depth_.first + index / kBlockPieces)[token] = scaling.scale;
      if (index == 0) factors[token] = by_blocks ? 1.0F : scaling.scale;
    };
    for_each_piece<2>(depth_.first * kBlockPieces, count, warps, encode);
  }

  const Matmul& product_;
  const RoundedLayout& layout_;
  uint8_t* memory_;
  DepthRange depth_;
};

}  // namespace tightbit::cuda::decode
