// Block scales as 16-bit multipliers of decoded codes.
//
// The four lanes of a quad hold the same two rows, so each converts the scales of one step, and
// lends them to the others. A pair has the upper row's in its low half.
#pragma once

#include "cuda/convert/decode_pair.cuh"
#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/weights/stage.h"

namespace tightbit::cuda {

TB_DEVICE uint32_t from_quad(uint32_t pair, int lane) {
  return __shfl_sync(kAllLanes, pair, lane, 4);
}

/// Only a float16 scale does not fit in a bfloat16 multiplier. What is left over is then a second.
template <class Half, ScaleCoding Coding>
struct Multipliers {
  static constexpr bool kHasRest = Coding == ScaleCoding::float16 && std::is_same_v<Half, BFloat16>;

  uint32_t leading;
  uint32_t rest;

  TB_DEVICE static Multipliers of(float2 scales) {
    const uint32_t leading = ptx::narrow_pair<Half>(scales.x, scales.y);
    if constexpr (!kHasRest) return {leading, 0};
    const float2 rounded = ptx::widen_pair<Half>(leading);
    return {leading, ptx::narrow_pair<Half>(scales.x - rounded.x, scales.y - rounded.y)};
  }

  [[nodiscard]] TB_DEVICE Multipliers of_lane(int lane) const {
    return {from_quad(leading, lane), kHasRest ? from_quad(rest, lane) : 0};
  }

  [[nodiscard]] TB_DEVICE uint32_t times(uint32_t codes, int row) const {
    if constexpr (!kHasRest)
      return ptx::multiply_pairs<Half>(codes, ptx::repeat_half(leading, row));
    return ptx::multiply_add_pairs<Half>(
        codes, ptx::repeat_half(leading, row),
        ptx::multiply_pairs<Half>(codes, ptx::repeat_half(rest, row)));
  }
};

/// Powers of two, one for each of a lane's rows, that bring its scales into the range of the type
/// that they are decoded to, and take them out of the accumulators again.
class RowFactors {
 public:
  RowFactors() = default;

  /// Without normalizers the scales stay as they are. With them, a row's normalizer becomes
  /// `target`, unless it is below `least_normalizer`, which then does.
  TB_DEVICE RowFactors(const float* normalizers, int64_t rows, const WarpPlace& place, float target,
                       float least_normalizer = 0.0F) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t channel =
          min_of<int64_t>(place.first_channel + place.row + accumulator_row(2 * half), rows - 1);
      factors_[half] = normalizers == nullptr
                           ? 1.0F
                           : quotient(target, max_of(normalizers[channel], least_normalizer));
    }
  }

  [[nodiscard]] TB_DEVICE float2 apply(float2 scales) const {
    return {scales.x * factors_[0], scales.y * factors_[1]};
  }

  [[nodiscard]] TB_DEVICE float of_row(int half) const {
    return half == 0 ? factors_[0] : factors_[1];
  }

  /// The codes were `code_factor` times too small.
  template <int Count>
  TB_DEVICE void restore(float (&acc)[Count], float code_factor) const {
    const float inverses[2] = {quotient(code_factor, factors_[0]),
                               quotient(code_factor, factors_[1])};
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= inverses[i / 2 % 2];
  }

 private:
  /// Of two powers of two, where all three are normal.
  TB_DEVICE static float quotient(float a, float b) {
    return float_of(bits_of(a) - bits_of(b) + bits_of(1.0F));
  }

  float factors_[2];
};

/// Where a row's normalizer goes in float16 if its codes have their true values, which are at most
/// 448.
inline constexpr float kFloat16Normalizer = 64.0F;

}  // namespace tightbit::cuda
