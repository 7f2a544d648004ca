// Outputs straight from an MMA's layout, for kernels whose rows are channels. A fragment is a
// warp's 16 channels by 8 tokens, and a lane has a Quad of it: see `accumulator_row`.
#pragma once

#include "cuda/matmul/common/epilogue.cuh"

namespace tightbit::cuda {

struct FragmentCorner {
  int token;
  int channel;
};

/// The scales and the bias of a lane's two channels.
class ChannelOperands {
 public:
  template <class Operands>
  TB_DEVICE ChannelOperands(const Operands& of_tile, int first_channel, bool with_bias = true) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors_[half] = of_tile.channel_factor[first_channel + accumulator_row(2 * half)];
      bias_[half] = with_bias ? of_tile.bias[first_channel + accumulator_row(2 * half)] : -0.0F;
    }
  }

  /// `token_factors` starts at the fragment's first token.
  [[nodiscard]] TB_DEVICE Quad<float> apply(Quad<float> sums, const float* token_factors) const {
    const float2 of_tokens =
        *reinterpret_cast<const float2*>(token_factors + accumulator_column(0));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums.acc[i] = apply_epilogue(sums.acc[i], i % 2 == 0 ? of_tokens.x : of_tokens.y,
                                   factors_[i / 2], bias_[i / 2]);
    }
    return sums;
  }

 private:
  float factors_[2];
  float bias_[2];
};

/// Out of line, as few products have zero points.
__device__ __noinline__ inline Quad<float> fragment_without_zero_points(const Matmul& product,
                                                                        Quad<int32_t> sums,
                                                                        FragmentCorner corner) {
  Quad<float> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t token = min_of<int64_t>(corner.token + accumulator_column(i), product.m - 1);
    const int64_t channel = min_of<int64_t>(corner.channel + accumulator_row(i), product.n - 1);
    values.acc[i] = product.corrected(sums.acc[i], product.token_offset(token),
                                      product.channel_offset(channel));
  }
  return values;
}

/// An output, and where a kernel must stop writing it.
struct Destination {
  const Output& out;
  int tokens;
  int channels;
};

/// For any type, alignment and edge.
class ElementStores {
 public:
  TB_DEVICE ElementStores(const Destination& to, FragmentCorner corner)
      : dtype_(to.out.dtype),
        row_bytes_(to.out.stride * (dtype_ == DType::float32 ? sizeof(float) : sizeof(uint16_t))),
        tokens_(to.tokens - corner.token - accumulator_column(0)),
        channels_(to.channels - corner.channel - accumulator_row(0)),
        first_(static_cast<uint8_t*>(to.out.data) +
               (corner.token + accumulator_column(0)) * row_bytes_ +
               (corner.channel + accumulator_row(0)) * int64_t{dtype_ == DType::float32 ? 4 : 2}) {}

  /// For the fragment that is so many tokens after the corner.
  TB_DEVICE void store(const Quad<float>& values, int token) const {
    const auto store_as = [&]<class T>(T, const auto& convert) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (token + i % 2 < tokens_ && i / 2 * 8 < channels_)
          reinterpret_cast<T*>(first_ + (token + i % 2) * row_bytes_)[i / 2 * 8] =
              static_cast<T>(convert(values.acc[i]));
      }
    };
    if (dtype_ == DType::float32) return store_as(float{}, [](float value) { return value; });
    store_as(uint16_t{}, [&](float value) { return narrow_pair(dtype_, value, 0.0F); });
  }

 private:
  DType dtype_;
  int64_t row_bytes_;
  int tokens_;
  int channels_;
  uint8_t* first_;
};

/// Whether QuadStores can write the outputs.
inline bool can_store_quads(const Output& out, int64_t channels) {
  return out.dtype != DType::float32 && (channels | out.stride) % kQuadChannels == 0 &&
         is_aligned(out.data, sizeof(uint2));
}

/// Transposes 16-bit fragments in registers, so that four lanes write a token's 32 bytes.
class QuadStores {
 public:
  /// The fragment's lower eight rows go so many channels after its first.
  TB_DEVICE QuadStores(const Destination& to, FragmentCorner corner, int lower_rows = 8)
      : stride_(to.out.stride), dtype_(to.out.dtype) {
    const int token = corner.token + lane_index() / 4;
    const int channel = corner.channel + lane_index() % 2 * lower_rows + lane_index() / 2 % 2 * 4;
    tokens_ = channel < to.channels ? to.tokens - token : 0;
    first_ = static_cast<uint16_t*>(to.out.data) + token * stride_ + channel;
  }

  /// For the whole warp: this lane's four outputs.
  [[nodiscard]] TB_DEVICE uint2 transposed(const Quad<float>& values) const {
    const uint32_t upper = ptx::movmatrix(narrow_pair(dtype_, values.acc[0], values.acc[1]));
    const uint32_t lower = ptx::movmatrix(narrow_pair(dtype_, values.acc[2], values.acc[3]));
    const bool is_odd = lane_index() % 2 != 0;
    const uint32_t swapped = __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 1);
    return {is_odd ? swapped : upper, is_odd ? lower : swapped};
  }

  /// For the fragment that is so many tokens after the corner.
  TB_DEVICE void store(uint2 outputs, int token) const {
    if (token < tokens_) *reinterpret_cast<uint2*>(first_ + token * stride_) = outputs;
  }
  TB_DEVICE void store(const Quad<float>& values, int token) const {
    store(transposed(values), token);
  }

 private:
  uint16_t* first_;
  int64_t stride_;
  int tokens_;
  DType dtype_;
};

}  // namespace tightbit::cuda
