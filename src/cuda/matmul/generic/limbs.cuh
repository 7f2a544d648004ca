// A float32 value is exactly the sum of three bfloat16 limbs, which the tensor cores can take.
#pragma once

#include "cuda/convert/floats.cuh"
#include "cuda/matmul/common/steps.h"

namespace tightbit::cuda {

/// An infinity or a NaN is all in its high limb. Where that meets another operand's lower limbs,
/// which may be zeros, it must count as zero.
enum class Limb : uint8_t { high, middle, low, finite_high };

/// Where the limbs of a matrix go: each plane is a matrix of one kind of them.
struct LimbPlanes {
  static constexpr int kMost = 6;

  uint16_t* data;
  // In elements, and multiples of kChunk.
  int64_t row_stride;
  int64_t plane_stride;
  int count;
  Limb limbs[kMost];

  TB_DEVICE void store(int64_t row, int64_t column, const float (&values)[kChunk]) const {
    constexpr float kLargest = 0x1.FEp127F;
    float rest[kChunk];
    float specials[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) rest[i] = is_finite(values[i]) ? values[i] : 0.0F;
    const auto take = [&](float (&taken)[kChunk]) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) taken[i] = clamped(rest[i], -kLargest, kLargest);
      const Chunk<uint16_t> limb = narrow<BFloat16>(taken);
      widen<BFloat16>(limb, taken);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) rest[i] -= taken[i];
      return limb;
    };
    float unused[kChunk];
    const Chunk<uint16_t> finite_high = take(specials);
    const Chunk<uint16_t> middle = take(unused);
    const Chunk<uint16_t> low = narrow<BFloat16>(rest);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) specials[i] = is_finite(values[i]) ? specials[i] : values[i];
    const Chunk<uint16_t> high = narrow<BFloat16>(specials);

    uint16_t* to = data + row * row_stride + column;
#pragma unroll 1
    for (int plane = 0; plane < count; ++plane, to += plane_stride) {
      auto& chunk = *reinterpret_cast<Chunk<uint16_t>*>(to);
      if (limbs[plane] == Limb::high) chunk = high;
      if (limbs[plane] == Limb::middle) chunk = middle;
      if (limbs[plane] == Limb::low) chunk = low;
      if (limbs[plane] == Limb::finite_high) chunk = finite_high;
    }
  }
};

/// Writes the limbs of a product's x, and zeros for any more of the `columns`.
void split_into_limbs(const Matmul& product, int64_t columns, const LimbPlanes& planes,
                      const Steps& steps);

}  // namespace tightbit::cuda
