// How a block's scale is chosen, and how a code becomes a value. Every back end calls these, or
// must give their bits.
#pragma once

#include <cmath>

#include "formats/scale_coding.h"
#include "tightbit/quantize.h"

namespace tightbit {

inline constexpr float kMinScale = 0x1p-126F;

/// The range of a block's values, widened to hold zero. After a NaN or an infinity, at least one
/// end is not finite. Symmetric rules use only the larger magnitude of the two ends.
struct Range {
  float lowest = 0.0F;
  float highest = 0.0F;

  TB_HD void include(float value) {
    lowest = min_of(lowest, value);
    highest = is_nan(value) ? value : max_of(highest, value);
  }
  TB_HD void include(const Range& other) {
    include(other.lowest);
    include(other.highest);
  }
  [[nodiscard]] TB_HD float largest() const { return max_of(highest, -lowest); }
};

struct Scaling {
  float scale = 1.0F;
  int32_t zero_point = 0;
};

struct ScalePolicy {
  ScaleRule rule = ScaleRule::absmax;
  bool symmetric = true;
  float amax_floor = 0.0F;
  const float* amax_ceiling = nullptr;
  /// For a format that has the choice: float16 scales, not bfloat16.
  bool float16_scales = false;
};

/// The scale that is stored for a `step` from one code value to the next.
template <class F>
TB_HD float finish_scale(float step, const ScalePolicy& policy) {
  constexpr uint32_t kMantissaMask = (1U << kFloatMantissaBits) - 1;
  float scale = max_of(step, kMinScale);
  if (policy.rule == ScaleRule::ceil) {
    scale = float_of((bits_of(scale) + kMantissaMask) & ~kMantissaMask);
  }
  if constexpr (F::kScaleCoding == ScaleCoding::e4m3) {
    return E4m3::decode(E4m3::encode(max_of(scale, E4m3::kMinSubnormal)));
  } else if constexpr (F::kScaleCoding == ScaleCoding::bfloat16) {
    using Half = Float16::Codec;
    return policy.float16_scales ? Half::decode(Half::encode(max_of(scale, Half::kMinSubnormal)))
                                 : BFloat16::widen(BFloat16::narrow(scale));
  } else {
    return scale;
  }
}

/// The OCP rule: the power of two that puts `amax` in the elements' top binade.
template <class F>
TB_HD float microscale(float amax) {
  constexpr int kTopExponent =
      static_cast<int>(bits_of(F::kQMax) >> kFloatMantissaBits) - kFloatBias;
  return E8m0::decode(max_of(static_cast<int>(E8m0::encode(amax)) - kTopExponent, 0));
}

/// `amax` is the largest finite magnitude of the whole tensor.
template <class F>
TB_HD float choose_global_scale(float amax) {
  return max_of(amax / (F::kQMax * E4m3::kMax), kMinScale);
}

/// A block that holds a NaN or an infinity gets a NaN scale. Values are to be divided by the
/// product of the scale and `global_scale`, which only a format that has one may pass.
template <class F>
TB_HD Scaling choose_scaling(const Range& range, const ScalePolicy& policy,
                             float global_scale = 1.0F) {
  if (!is_finite(range.lowest) || !is_finite(range.highest)) return {float_of(kFloatNanBits), 0};
  if constexpr (F::kIsInteger) {
    if (!policy.symmetric) {
      constexpr float kSteps = F::kMaxCode - F::kMinCode;
      const float width = range.highest - range.lowest;
      // Halving both ends is exact where their difference overflows.
      const float step = is_finite(width)
                             ? width / kSteps
                             : (0.5F * range.highest - 0.5F * range.lowest) / (0.5F * kSteps);
      const float scale = finish_scale<F>(step, policy);
      // A narrow scale may have been rounded or clamped far down.
      return {scale, F::kMinCode - round_to_int(max_of(range.lowest / scale, -kSteps))};
    }
  }
  float amax = max_of(range.largest(), policy.amax_floor);
  if (policy.amax_ceiling != nullptr) amax = min_of(amax, *policy.amax_ceiling);
  if constexpr (F::kScaleCoding == ScaleCoding::e8m0) {
    if (policy.rule != ScaleRule::ceil) return {microscale<F>(amax), 0};
  }
  float step = amax / F::kQMax;
  if constexpr (F::kScaleCoding == ScaleCoding::e4m3) {
    // The bounds also absorb the zero, infinite and negative quotients of a hopeless global scale.
    step /= global_scale;
    step = step > 0.0F ? min_of(step, E4m3::kMax) : 0.0F;
  }
  return {finish_scale<F>(step, policy), 0};
}

/// The value of a code, ready to be narrowed to a type whose largest finite value is `limit`.
/// Rounding can carry a value just past the largest float, so finite factors saturate.
TB_HD float scaled_value(float code, const Scaling& scaling, float global_scale, float limit) {
  const float value =
      (code - static_cast<float>(scaling.zero_point)) * scaling.scale * global_scale;
  const bool finite = is_finite(code) && is_finite(scaling.scale) && is_finite(global_scale);
  return finite ? clamped(value, -limit, limit) : value;
}

}  // namespace tightbit
