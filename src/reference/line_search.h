// The search for a group's scale and offset under calibration.
//
// A trial rounds the whole group on one line, feeding each error to the columns after it as the
// final rounding will. So its cost is just what that line would add to the layer's output error. A
// coarse sweep is followed by a fine one around the winner.
//
// `Lanes` trials run side by side, for the compiler to vectorize. They never meet, so their number
// changes no bit.
#pragma once

#include <cstring>

#include "reference/grids.h"
#include "tightbit/detail/calibration.h"

// GCC would otherwise unroll a short loop first, and then fail to vectorize its branches.
#ifdef __CUDACC__
#define TB_VECTOR_LOOP
#else
#define TB_VECTOR_LOOP _Pragma("GCC unroll 1")
#endif

namespace tightbit::reference {

/// Neighbouring lanes. Left to itself, GCC vectorizes the feedback along the columns instead.
#ifdef __CUDACC__
using LanePack = float;
#else
using LanePack = float __attribute__((vector_size(32)));
#endif

template <class Grid, int Lanes>
class LineSearch {
 public:
  /// The group is `count` columns of the panel, from `first`. `row` is its row of the values.
  TB_HD LineSearch(const Panel& job, const Grid& grid, const float* row, int64_t first,
                   int64_t count)
      : job_(job), grid_(grid), row_(row), first_(first), count_(count) {
    for (int64_t i = first; i < first + count; ++i) range_.include(row[i]);
  }

  /// As it is wanted, before the grid rounds it.
  [[nodiscard]] TB_HD Line best() {
    if (grid_.has_offset()) {
      sweep_both_ends();
    } else {
      sweep_step();
    }
    return line_of(best_);
  }

 private:
  static constexpr int kTrials = 16;
  static constexpr bool kIsE4m3 = Grid::kScaleCoding == ScaleCoding::e4m3;
  static constexpr bool kIsE8m0 = Grid::kScaleCoding == ScaleCoding::e8m0;
  /// How far a sweep narrows the range. Clipping pays less, the more levels there are.
  static constexpr float kNarrowing = Grid::kBits <= 3   ? 0.55F
                                      : Grid::kBits == 4 ? 0.36F
                                      : Grid::kBits == 5 ? 0.2F
                                                         : 0.08F;
  static constexpr float kWidening = Grid::kBits <= 5 ? 0.12F : 0.1F;
  static_assert(kTrials % Lanes == 0);

  /// Factors for the two ends of the group's range. With no offset only `high` counts, and a
  /// negative one mirrors the levels.
  struct Trial {
    float low = 1.0F;
    float high = 1.0F;
  };

  [[nodiscard]] TB_HD Line line_of(const Trial& trial) const {
    if (grid_.has_offset()) {
      const float lowest = range_.lowest * trial.low;
      const float step = (range_.highest * trial.high - lowest) / (Grid::kHighest - Grid::kLowest);
      return {step, lowest - step * Grid::kLowest};
    }
    const bool mirrors = trial.high < 0.0F;
    const float above = mirrors ? -range_.lowest : range_.highest;
    const float below = mirrors ? -range_.highest : range_.lowest;
    // Formats with an offset, whose lowest level may be zero, never come here.
    constexpr float kLowest = min_of(Grid::kLowest, -1.0F);
    return {max_of(above / Grid::kHighest, below / kLowest) * trial.high};
  }

  TB_HD void sweep_step() {
    if constexpr (kIsE4m3) {
      // Each byte from 0.75 to 1.9 times the plain scale: E2M1's top may be 6, 4 or 3.
      sweep([](float i) { return Trial{.high = 0.75F + i * (0.044F + i * 0.0022F)}; });
    } else if constexpr (kIsE8m0) {
      sweep([](float i) { return Trial{.high = 1.5F - i * 0.08F}; });
    } else {
      constexpr float kSpacing = (kNarrowing + kWidening) / (kTrials - 1);
      const auto factor = [](float i) { return 1.0F + kWidening - i * kSpacing; };
      sweep([&](float i) { return Trial{.high = factor(i)}; });
      if (Grid::kHasSignedSteps) sweep([&](float i) { return Trial{.high = -factor(i)}; });
      const float centre = best_.high;
      sweep([&](float i) { return Trial{.high = centre + (i - 7.5F) * (kSpacing / 8)}; });
    }
  }

  TB_HD void sweep_both_ends() {
    constexpr float kSpacing = (kNarrowing + 0.5F * kWidening) / 4;
    Trial centre{1.0F - 0.3F * kNarrowing, 1.0F - 0.3F * kNarrowing};
    float spacing = kSpacing;
    TB_GPU_NO_UNROLL
    for (int round = 0; round < 3; ++round) {
      sweep([&](float i) {
        const auto row = static_cast<float>(static_cast<int>(0.25F * i));
        return Trial{centre.low + (row - 1.5F) * spacing,
                     centre.high + (i - 4 * row - 1.5F) * spacing};
      });
      centre = best_;
      spacing *= 0.45F;
    }
  }

  /// Tries `trial_at(0)` to `trial_at(kTrials - 1)`. The first with the least cost wins.
  TB_CALLS_EITHER_SIDE
  template <class TrialAt>
  TB_HD void sweep(const TrialAt& trial_at) {
    TB_GPU_NO_UNROLL
    for (int start = 0; start < kTrials; start += Lanes) {
      Line lines[Lanes];
      for (int lane = 0; lane < Lanes; ++lane) {
        const Trial trial = trial_at(static_cast<float>(start + lane));
        lines[lane] = grid_.rounded(line_of(trial), job_.column(first_));
      }
      float costs[Lanes];
      measure(lines, costs);
      for (int lane = 0; lane < Lanes; ++lane) {
        if (costs[lane] < least_cost_) {
          least_cost_ = costs[lane];
          best_ = trial_at(static_cast<float>(start + lane));
        }
      }
    }
  }

  TB_HD void measure(const Line (&lines)[Lanes], float (&costs)[Lanes]) const {
    float steps[Lanes];
    float offsets[Lanes];
    float per_step[Lanes];
    for (int lane = 0; lane < Lanes; ++lane) {
      steps[lane] = lines[lane].step;
      offsets[lane] = lines[lane].offset;
      per_step[lane] = inverse_or_zero(steps[lane]);
      costs[lane] = 0.0F;
    }
    constexpr int kPacks = Lanes * sizeof(float) / sizeof(LanePack);
    LanePack errors[detail::kWidestCompensatedGroup][kPacks];
    const bool feeds_back = job_.feedback != nullptr;
    for (int64_t j = 0; j < count_; ++j) {
      LanePack packs[kPacks];
      for (LanePack& pack : packs) pack = row_[first_ + j] - LanePack{};
      for (int64_t i = 0; feeds_back && i < j; ++i) {
        const float share = job_.feedback[(first_ + i) * job_.feedback_stride + first_ + j];
        TB_UNROLL_GROUP
        for (int pack = 0; pack < kPacks; ++pack) packs[pack] -= errors[i][pack] * share;
      }
      float values[Lanes];
      std::memcpy(values, packs, sizeof(values));
      const float importance = job_.importance[first_ + j];
      TB_VECTOR_LOOP
      for (int lane = 0; lane < Lanes; ++lane) {
        const float level = Grid::nearest((values[lane] - offsets[lane]) * per_step[lane]);
        values[lane] -= steps[lane] * level + offsets[lane];
        costs[lane] += values[lane] * values[lane] * importance;
      }
      if (feeds_back) std::memcpy(errors[j], values, sizeof(values));
    }
  }

  const Panel& job_;
  const Grid& grid_;
  const float* row_;
  int64_t first_;
  int64_t count_;
  Range range_;
  Trial best_;
  float least_cost_ = Float32::kMax;
};

}  // namespace tightbit::reference
