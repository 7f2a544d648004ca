// The search for the step and offset that suit one group, before they are rounded for storage.
//
// A trial sends the group's extremes to chosen places near the ends of the levels, and rounds every
// value to a level. Least squares then gives the best line through those levels, and its error,
// from three sums. The trial with the least error wins.
#pragma once

#include "formats/gguf/lanes.h"

namespace tightbit::gguf {

/// The values of a group, in each lane.
template <BlockFormat F, class L>
using Group = typename L::Floats[F::kGroup];

/// `count` numbers, evenly spaced from `first` to `last`.
struct Sweep {
  int count = 0;
  float first = 0.0F;
  float last = 0.0F;

  [[nodiscard]] TB_HD constexpr float spacing() const {
    return count > 1 ? (last - first) / static_cast<float>(count - 1) : 0.0F;
  }
  [[nodiscard]] TB_HD constexpr float at(int index) const {
    return first + static_cast<float>(index) * spacing();
  }
};

/// How many steps beyond an end of the levels an extreme value is sent. Going beyond clips it, for
/// a finer step. Stopping short gives a coarser step, on which the values may happen to fall well:
/// the more levels there are, the less that costs.
struct Overshoots {
  Sweep low;
  Sweep high;
};

/// Finer or wider sweeps take less than 0.5% off the error on normal and heavy-tailed weights.
template <BlockFormat F>
TB_HD constexpr Overshoots overshoots() {
  constexpr int kBits = F::Code::kBits;
  if (!F::Code::kIsUniform) return {{6, -21.0F, 14.0F}, {3, -8.0F, 8.0F}};
  if (kHasOffset<F>) {
    const Sweep both = kBits <= 2 ? Sweep{3, -0.1F, 0.6F} : Sweep{4, -0.85F, 0.5F};
    return {both, both};
  }
  if (kBits <= 4) return {{8, -1.2F, 0.9F}};
  return {kBits == 5 ? Sweep{12, -2.4F, 0.9F} : Sweep{12, -6.0F, 0.6F}};
}

template <class L>
struct Fit {
  typename L::Floats step{};
  typename L::Floats offset{};
  /// The line should keep its value at this level when its step is rounded.
  typename L::Floats mean_level{};
};

/// The first of the values with the largest magnitude.
template <BlockFormat F, class L>
TB_HD typename L::Floats peak_of(const Group<F, L>& x) {
  typename L::Floats peak{};
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) peak = magnitude<L>(x[i]) > magnitude<L>(peak) ? x[i] : peak;
  return peak;
}

template <class L>
struct Ends {
  typename L::Floats lowest{};
  typename L::Floats highest{};

  TB_HD void include(const Ends& other) {
    lowest = other.lowest < lowest ? other.lowest : lowest;
    highest = other.highest > highest ? other.highest : highest;
  }
};

template <BlockFormat F, class L>
TB_HD Ends<L> ends_of(const Group<F, L>& x) {
  Ends<L> ends{x[0], x[0]};
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) ends.include({x[i], x[i]});
  return ends;
}

/// The step may have either sign, so the peak may go to either end of the levels.
template <BlockFormat F, class L>
TB_HD Fit<L> fit_step(const Group<F, L>& x) {
  using Floats = typename L::Floats;
  using Code = typename F::Code;
  constexpr Sweep kLow = overshoots<F>().low;
  constexpr Sweep kHigh = overshoots<F>().high;
  const Floats per_peak = inverse_or_zero<L>(peak_of<F, L>(x));
  Fit<L> best;
  Floats most_explained{};
  TB_GPU_NO_UNROLL
  for (int trial = 0; trial < kLow.count + kHigh.count; ++trial) {
    const float place = trial < kLow.count ? Code::kMin - kLow.at(trial)
                                           : Code::kMax + kHigh.at(trial - kLow.count);
    const Floats per_step = per_peak * place;
    Floats products{};
    Floats squares{};
    TB_GPU_UNROLL
    for (int i = 0; i < F::kGroup; ++i) {
      const Floats level = Levels<Code, L>::nearest(x[i] * per_step);
      products += x[i] * level;
      squares += level * level;
    }
    // The error is the values' sum of squares, less what the line explains.
    const Floats step = products * inverse_or_zero<L>(squares);
    const Floats explained = step * products;
    best.step = explained > most_explained ? step : best.step;
    most_explained = explained > most_explained ? explained : most_explained;
  }
  return best;
}

/// Under unsigned sub-mins, the offset cannot be above zero.
template <BlockFormat F, class L>
TB_HD Fit<L> fit_step_and_offset(const Group<F, L>& x) {
  using Floats = typename L::Floats;
  using Code = typename F::Code;
  static_assert(Code::kMin == 0 && (!kHasSubScales<F> || F::kOffset == Offset::subtracted));
  constexpr Sweep kLow = overshoots<F>().low;
  constexpr Sweep kHigh = overshoots<F>().high;
  constexpr float kCount = F::kGroup;

  Ends<L> ends = ends_of<F, L>(x);
  if constexpr (kHasSubScales<F>) ends.include({Floats{}, ends.highest});
  const Floats width = ends.highest - ends.lowest;
  const Floats per_width = inverse_or_zero<L>(width);
  // Values are taken from their mean, so that the sums do not cancel.
  Floats mean{};
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) mean += x[i] - ends.lowest;
  mean = ends.lowest + mean / kCount;

  Fit<L> best{.step = width / float{Code::kMax}, .offset = ends.lowest};
  auto most_explained = all<Floats>(-Float32::kMax);
  TB_GPU_NO_UNROLL
  for (int trial = 0; trial < kLow.count * kHigh.count; ++trial) {
    const float below = kLow.at(trial / kHigh.count);
    const float levels = Code::kMax + below + kHigh.at(trial % kHigh.count);
    const Floats per_step = per_width * levels;
    const Floats level_of_mean = (mean - ends.lowest) * per_step - below;
    Floats sum{};
    Floats squares{};
    Floats products{};
    TB_GPU_UNROLL
    for (int i = 0; i < F::kGroup; ++i) {
      const Floats centred = x[i] - mean;
      const Floats level = Levels<Code, L>::nearest(centred * per_step + level_of_mean);
      sum += level;
      squares += level * level;
      products += centred * level;
    }
    Fit<L> fit{.mean_level = sum / kCount};
    fit.step = products * inverse_or_zero<L>(squares - sum * fit.mean_level);
    fit.offset = mean - fit.step * fit.mean_level;
    Floats explained = fit.step * products;
    if constexpr (kHasSubScales<F>) {
      const Floats whole_products = products + mean * sum;
      const Floats step_from_zero = whole_products * inverse_or_zero<L>(squares);
      const auto is_above = fit.offset > 0.0F;
      explained = is_above ? step_from_zero * whole_products - mean * mean * kCount : explained;
      fit.step = is_above ? step_from_zero : fit.step;
      fit.offset = is_above ? Floats{} : fit.offset;
    }
    const auto wins = explained > most_explained;
    best = {wins ? fit.step : best.step, wins ? fit.offset : best.offset,
            wins ? fit.mean_level : best.mean_level};
    most_explained = wins ? explained : most_explained;
  }
  return best;
}

/// First brings the values within a bound that is beyond every format's range, so that no sum
/// overflows.
template <BlockFormat F, class L>
TB_HD Fit<L> fit_group(Group<F, L>& x) {
  constexpr float kBound = 0x1p30F;
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) x[i] = L::bounded(x[i], -kBound, kBound);
  if constexpr (kHasOffset<F>) {
    return fit_step_and_offset<F, L>(x);
  } else {
    return fit_step<F, L>(x);
  }
}

}  // namespace tightbit::gguf
