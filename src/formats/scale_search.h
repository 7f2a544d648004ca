// The "mse" rule: try a few scales around the standard one, and keep the first with the least
// error.
//
// Each value's error is rounded to a whole number of 2^-12 of the block's largest magnitude before
// it is squared. The sum is then an integer, so every back end finds the same one in any order.
#pragma once

#include "formats/scaling.h"

namespace tightbit {

template <class F>
class ScaleSearch {
 public:
  static constexpr float kErrorSteps = 4096.0F;

  TB_HD ScaleSearch(const Range& range, const ScalePolicy& policy, float global_scale)
      : range_(range),
        policy_(policy),
        global_scale_(global_scale),
        standard_(choose_scaling<F>(range, policy, global_scale)),
        error_factor_(kErrorSteps / range.largest()) {}

  /// One, unless the rule is "mse" and the block's errors can be measured.
  [[nodiscard]] TB_HD int candidates() const {
    constexpr float kFarthest = 0x1p100F;
    const bool measurable = is_finite(standard_.scale) && range_.largest() >= 1.0F / kFarthest &&
                            range_.largest() <= kFarthest;
    return policy_.rule == ScaleRule::mse && measurable ? kCandidates : 1;
  }

  /// The first is the "absmax" rule's. Byte scales go on to the codes above that, and then to those
  /// below. Other scales are those of an ever narrower range.
  [[nodiscard]] TB_HD Scaling candidate(int index) const {
    if (index == 0) return standard_;
    const int step = index <= kStepsUp ? index : kStepsUp - index;
    if constexpr (F::kScaleCoding == ScaleCoding::e4m3) {
      return {E4m3::decode(clamped<int>(E4m3::encode(standard_.scale) + step, 1, E4m3::kMaxCode))};
    } else if constexpr (F::kScaleCoding == ScaleCoding::e8m0) {
      return {E8m0::decode(max_of<int>(E8m0::encode(standard_.scale) + step, 0))};
    } else {
      const float factor = 1.0F - static_cast<float>(index) * kNarrowing;
      return choose_scaling<F>({range_.lowest * factor, range_.highest * factor}, policy_);
    }
  }

  [[nodiscard]] TB_HD uint32_t squared_error(float value, const Scaling& scaling) const {
    const float divisor = scaling.scale * global_scale_;
    const float code = F::decode(F::encode(value / divisor, scaling.zero_point));
    const float error =
        ((code - static_cast<float>(scaling.zero_point)) * divisor - value) * error_factor_;
    // A NaN, from a hopeless global scale, counts as the worst too.
    const int32_t whole = round_to_int(::fabsf(error) < kErrorSteps ? error : kErrorSteps);
    return static_cast<uint32_t>(whole * whole);
  }

  /// `total(scaling)` adds up `squared_error` over the block.
  TB_CALLS_EITHER_SIDE
  template <class Total>
  [[nodiscard]] TB_HD Scaling best(const Total& total) const {
    const int count = candidates();
    Scaling chosen = standard_;
    uint64_t least = ~uint64_t{0};
    for (int index = 0; count > 1 && index < count; ++index) {
      const Scaling scaling = candidate(index);
      const uint64_t error = total(scaling);
      if (error >= least) continue;
      least = error;
      chosen = scaling;
    }
    return chosen;
  }

 private:
  static constexpr bool kIsE4m3 = F::kScaleCoding == ScaleCoding::e4m3;
  static constexpr bool kIsE8m0 = F::kScaleCoding == ScaleCoding::e8m0;
  static constexpr int kCandidates = kIsE4m3 ? 11 : kIsE8m0 ? 3 : 16;
  static constexpr int kStepsUp = kIsE4m3 ? 7 : 1;
  static constexpr float kNarrowing = 1.0F / 32;

  Range range_;
  ScalePolicy policy_;
  float global_scale_;
  Scaling standard_;
  float error_factor_;
};

}  // namespace tightbit
