// From finished sums to outputs.
#pragma once

#include "cuda/matmul/fragments.cuh"
#include "cuda/matmul/tiles.h"
#include "cuda/ptx/arithmetic.cuh"

namespace tightbit::cuda {

/// What the epilogue needs of a tile's rows and columns. Kernels fetch it into shared memory while
/// the main loop runs, so that the epilogue waits for no global load.
template <int Tokens, int Channels>
struct alignas(16) EpilogueTerms {
  float channel_factor[Channels];
  float bias[Channels];
  float token_factor[Tokens];

  /// `threads` threads share the work.
  TB_DEVICE void fetch(const Matmul& product, const Tile& tile, int thread, int threads) {
    fetch_of_weight(product, tile, thread, threads);
    fetch_rest(product, tile, thread, threads);
  }

  /// The part that a packed weight has ready early.
  TB_DEVICE void fetch_of_weight(const Matmul& product, const Tile& tile, int thread, int threads) {
#pragma unroll 1
    for (int i = thread; i < tile.channels; i += threads) {
      channel_factor[i] = product.w.factor(min_of<int64_t>(tile.first_channel + i, product.n - 1));
    }
  }

  TB_DEVICE void fetch_rest(const Matmul& product, const Tile& tile, int thread, int threads) {
#pragma unroll 1
    for (int i = thread; i < tile.channels + tile.tokens; i += threads) {
      if (i < tile.channels) {
        bias[i] = product.bias.at(min_of<int64_t>(tile.first_channel + i, product.n - 1));
      } else {
        const int token = i - tile.channels;
        token_factor[token] =
            product.x.factor(min_of<int64_t>(tile.first_token + token, product.m - 1));
      }
    }
  }

  [[nodiscard]] TB_DEVICE float finish(float sum, int token, int channel) const {
    return finish_sum(sum, token_factor[token], channel_factor[channel], bias[channel]);
  }
};

TB_DEVICE uint32_t narrow_pair(DType dtype, float first, float second) {
  return dtype == DType::bfloat16 ? ptx::narrow_pair<BFloat16>(first, second)
                                  : ptx::narrow_pair<Float16>(first, second);
}

/// Writes one output, if the product has it.
TB_DEVICE void store_output(const Matmul& product, int token, int channel, float value) {
  if (token >= product.m || channel >= product.n) return;
  const Output& out = product.out;
  const int64_t index = token * out.stride + channel;
  if (out.dtype == DType::float32) {
    static_cast<float*>(out.data)[index] = value;
  } else {
    static_cast<uint16_t*>(out.data)[index] =
        static_cast<uint16_t>(narrow_pair(out.dtype, value, 0));
  }
}

/// Out of line, as few products have zero points.
__device__ __noinline__ inline float without_zero_points(const Matmul& product, int32_t sum,
                                                         int token, int channel) {
  return product.corrected(sum, product.token_offset(token), product.channel_offset(channel));
}

/// The sums of one token for four neighbouring channels.
template <class Sum>
struct alignas(16) Quad {
  static constexpr int kChannels = 4;

  Sum sums[kChannels];

  TB_DEVICE void add(const Quad& other) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sums[i] += other.sums[i];
  }

  /// `token` and `channel` count from the tile's corner, and lie within the product.
  template <class Terms>
  TB_DEVICE void finish(const Matmul& product, const Tile& tile, const Terms& terms, int token,
                        int channel) const {
    const int row = tile.first_token + token;
    const int column = tile.first_channel + channel;
    float values[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      values[i] = terms.finish(exact(product, sums[i], row, column + i), token, channel + i);
    }

    const Output& out = product.out;
    const int size = size_of(out.dtype);
    void* first = static_cast<uint8_t*>(out.data) + (row * out.stride + column) * size;
    const bool misaligned = (reinterpret_cast<uintptr_t>(first) & (kChannels * size - 1)) != 0;
    if (misaligned || column + kChannels > product.n) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) store_output(product, row, column + i, values[i]);
    } else if (out.dtype == DType::float32) {
      *static_cast<float4*>(first) = {values[0], values[1], values[2], values[3]};
    } else {
      *static_cast<uint2*>(first) = {narrow_pair(out.dtype, values[0], values[1]),
                                     narrow_pair(out.dtype, values[2], values[3])};
    }
  }

 private:
  TB_DEVICE static float exact(const Matmul& product, Sum sum, int token, int channel) {
    if constexpr (std::is_integral_v<Sum>) {
      if (product.has_zero_points() && channel < product.n) {
        return without_zero_points(product, sum, token, channel);
      }
    }
    return static_cast<float>(sum);
  }
};

/// A tile's sums in shared memory as [token][channel], for kernels whose warps hold channels as
/// rows. Turning them this way round makes the stores to global memory contiguous.
template <class Sum>
class SumTile {
 public:
  TB_HD static constexpr int bytes(int tokens, int channels) {
    return tokens * pitch(channels) * sizeof(Sum);
  }

  TB_DEVICE SumTile(void* memory, const Tile& tile)
      : sums_(static_cast<Sum*>(memory)), tile_(tile) {}

  /// A warp's sums, which start at that token and channel of the tile.
  template <int Count>
  TB_DEVICE void put(const Sum (&sums)[Count], int token, int channel) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) *at(token + sum_column(i), channel + sum_row(i)) = sums[i];
  }

  [[nodiscard]] TB_DEVICE const Quad<Sum>& quad(int token, int channel) const {
    return *reinterpret_cast<const Quad<Sum>*>(at(token, channel));
  }

 private:
  /// The padding spreads the lanes of `put` over all the banks.
  TB_HD static constexpr int pitch(int channels) { return channels + 4; }
  [[nodiscard]] TB_DEVICE Sum* at(int token, int channel) const {
    return sums_ + token * pitch(tile_.channels) + channel;
  }

  Sum* sums_;
  Tile tile_;
};

/// Calls `body(token, channel)` for this thread's share of the tile's quads within the product.
template <class Body>
TB_DEVICE void for_each_quad(const Matmul& product, const Tile& tile, int thread, int threads,
                             const Body& body) {
  constexpr int kChannels = Quad<float>::kChannels;
  const uint32_t row_quads = tile.channels / kChannels;  // A power of two.
  const int row_bits = __ffs(row_quads) - 1;
  const uint32_t quads = min_of<int64_t>(tile.tokens, product.m - tile.first_token) * row_quads;
#pragma unroll 1
  for (uint32_t quad = thread; quad < quads; quad += threads) {
    const int channel = (quad & (row_quads - 1)) * kChannels;
    if (tile.first_channel + channel < product.n) body(quad >> row_bits, channel);
  }
}

}  // namespace tightbit::cuda
