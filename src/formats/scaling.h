// How a block's scale is chosen, and how a code becomes a value. Every back end calls these, or
// must give their bits.
#pragma once

#include "numeric/floats.h"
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
};

TB_HD float finish_scale(float scale, ScaleRule rule) {
  constexpr uint32_t kMantissaMask = (1U << kFloatMantissaBits) - 1;
  scale = max_of(scale, kMinScale);
  if (rule != ScaleRule::ceil) return scale;
  return float_of((bits_of(scale) + kMantissaMask) & ~kMantissaMask);
}

/// A block that holds a NaN or an infinity gets a NaN scale.
template <class F>
TB_HD Scaling choose_scaling(const Range& range, const ScalePolicy& policy) {
  if (!is_finite(range.lowest) || !is_finite(range.highest)) return {float_of(kFloatNanBits), 0};
  if constexpr (F::kIsInteger) {
    if (!policy.symmetric) {
      constexpr float kSteps = F::kMaxCode - F::kMinCode;
      const float width = range.highest - range.lowest;
      // Halving both ends is exact where their difference overflows.
      const float step = is_finite(width)
                             ? width / kSteps
                             : (0.5F * range.highest - 0.5F * range.lowest) / (0.5F * kSteps);
      const float scale = finish_scale(step, policy.rule);
      return {scale, F::kMinCode - round_to_int(range.lowest / scale)};
    }
  }
  float amax = max_of(max_of(range.highest, -range.lowest), policy.amax_floor);
  if (policy.amax_ceiling != nullptr) amax = min_of(amax, *policy.amax_ceiling);
  return {finish_scale(amax / F::kTop, policy.rule), 0};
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
