// Values to the fields of a block, for any format, from its description.
//
// A block of one group is encoded by `encode_small_block`. One with sub-scales takes three steps,
// of which only the second joins its groups:
//   1. `fit_group` finds the line that each group would like;
//   2. `Needs` makes the block's two floats just large enough for all of those;
//   3. `encode_group` picks the group's two integers by their true error, and then its codes.
#pragma once

#include "formats/gguf/fit.h"
#include "tightbit/quantize.h"

namespace tightbit::gguf {

/// Whether the format has a rule with no search, which ScaleRule::absmax then means.
template <BlockFormat F>
inline constexpr bool kHasPlainRule = !kHasSubScales<F> && F::Code::kIsUniform;

/// Calls `visitor` with whether this rule searches, as a std::bool_constant.
template <BlockFormat F, class Visitor>
decltype(auto) visit_rule(ScaleRule rule, Visitor&& visitor) {
  if constexpr (kHasPlainRule<F>) {
    if (rule != ScaleRule::mse) return visitor(std::false_type{});
  }
  return visitor(std::true_type{});
}

/// Zero if all the values are finite, and otherwise NaN.
template <BlockFormat F, class L>
TB_HD typename L::Floats probe(const Group<F, L>& x) {
  typename L::Floats product{};
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) product *= x[i];
  return product;
}

/// The bits of a block's scale. A NaN there makes every value NaN, whatever the other fields hold.
template <class L>
TB_HD typename L::Ints scale_or_nan(typename L::Ints scale, typename L::Floats probed) {
  return probed == 0.0F ? scale : all<typename L::Ints>(int32_t{Float16::Codec::kNanCode});
}

/// A line as it is stored, to whose nearest level each value goes.
template <BlockFormat F, class L>
class NearestRule {
 public:
  using Floats = typename L::Floats;

  TB_HD NearestRule(Floats step, Floats offset)
      : step_(step), offset_(offset), per_step_(inverse_or_zero<L>(step)) {}

  [[nodiscard]] TB_HD Floats decoded(Floats value) const {
    const Floats product = step_ * Levels<typename F::Code, L>::nearest(steps(value));
    return kHasOffset<F> ? product + offset_ : product;
  }
  [[nodiscard]] TB_HD typename L::Ints code(Floats value) const {
    return Levels<typename F::Code, L>::bits_of_nearest(steps(value));
  }

 private:
  [[nodiscard]] TB_HD Floats steps(Floats value) const {
    return (kHasOffset<F> ? value - offset_ : value) * per_step_;
  }

  Floats step_;
  Floats offset_;
  Floats per_step_;
};

/// ggml's rule: the extremes go to the ends of the levels, and values are multiplied by the inverse
/// of the step as it was before it was rounded to float16.
template <BlockFormat F, class L>
class PlainRule {
 public:
  using Floats = typename L::Floats;
  using Ints = typename L::Ints;
  using Code = typename F::Code;

  TB_HD explicit PlainRule(const Group<F, L>& x) {
    Floats step;
    if constexpr (kHasOffset<F>) {
      const Ends<L> ends = ends_of<F, L>(x);
      origin_ = Half<L>::saturated(ends.lowest);
      step = (ends.highest > origin_ ? ends.highest - origin_ : Floats{}) / float{Code::kMax};
      min = Half<L>::nearest(origin_);
    } else if constexpr (kIsSigned) {
      step = magnitude<L>(peak_of<F, L>(x)) / float{Code::kMax};
    } else {
      step = peak_of<F, L>(x) / float{Code::kMin};
    }
    scale = Half<L>::nearest(step);
    per_step_ = inverse_or_zero<L>(Half<L>::saturated(step));
  }

  [[nodiscard]] TB_HD Floats decoded(Floats value) const {
    return scale.value * L::to_floats(level(value)) + min.value;
  }
  [[nodiscard]] TB_HD Ints code(Floats value) const {
    return Levels<Code, L>::bits_of_level(level(value));
  }

  Half<L> scale;
  Half<L> min;

 private:
  /// Two's complement codes leave their lowest level unused, and ties go away from zero, not up.
  static constexpr bool kIsSigned = Code::kFlip != 0;

  [[nodiscard]] TB_HD Ints level(Floats value) const {
    const Floats steps = (kHasOffset<F> ? value - origin_ : value) * per_step_;
    if constexpr (kIsSigned) {
      // A whole half would also carry the number just below a tie.
      constexpr int32_t kUnderHalf = bits_of(0.5F) - 1;
      const Floats inside = L::bounded(steps, -Code::kMax, Code::kMax);
      const Ints sign = __builtin_bit_cast(Ints, inside) & static_cast<int32_t>(kFloatSignBit);
      return L::truncate(inside + __builtin_bit_cast(Floats, sign | kUnderHalf));
    } else {
      constexpr float kShift = 0.5F - Code::kMin;
      return L::truncate(L::bounded(steps + kShift, 0, Code::kMax - Code::kMin)) + Code::kMin;
    }
  }

  Floats origin_{};
  Floats per_step_{};
};

template <BlockFormat F, class L, class Rule>
TB_HD typename L::Floats squared_error(const Group<F, L>& x, const Rule& rule) {
  typename L::Floats sum{};
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) {
    const auto error = rule.decoded(x[i]) - x[i];
    sum += error * error;
  }
  return sum;
}

/// The bits of a group's fields, and of those of its block, with zeros above them.
template <BlockFormat F, class L>
struct Encoded {
  typename L::Ints scale{};
  typename L::Ints min{};
  typename L::Ints sub_scale{};
  typename L::Ints sub_min{};
  typename L::Ints codes[F::kGroup];
};

/// The line that the search finds for a block of one group. It brings `x` within bounds.
template <BlockFormat F, class L>
struct SearchedRule : NearestRule<F, L> {
  TB_HD explicit SearchedRule(Group<F, L>& x) : SearchedRule(fit_group<F, L>(x)) {}

  Half<L> scale;
  Half<L> min;

 private:
  TB_HD explicit SearchedRule(const Fit<L>& fit)
      : SearchedRule(Half<L>::nearest(fit.step), Half<L>::nearest(fit.offset)) {}
  TB_HD SearchedRule(const Half<L>& step, const Half<L>& offset)
      : NearestRule<F, L>(step.value, offset.value), scale(step), min(offset) {}
};

/// Where there is a plain rule, a search is kept only if it does better. It spoils `x`.
template <BlockFormat F, class L, bool Searches>
TB_HD void encode_small_block(Group<F, L>& x, Encoded<F, L>& out) {
  static_assert(F::kGroups == 1 && F::kOffset != Offset::subtracted);
  const auto probed = probe<F, L>(x);
  const std::conditional_t<kHasPlainRule<F>, PlainRule<F, L>, SearchedRule<F, L>> rule(x);
  out.scale = rule.scale.bits;
  out.min = rule.min.bits;
  if constexpr (kHasPlainRule<F> && Searches) {
    // More than the rounding of the two sums can account for.
    constexpr float kMargin = 1.0F + 0x1p-16F;
    const SearchedRule<F, L> found(x);
    const auto wins = squared_error<F, L>(x, found) * kMargin < squared_error<F, L>(x, rule);
    out.scale = wins ? found.scale.bits : out.scale;
    out.min = wins ? found.min.bits : out.min;
    TB_GPU_UNROLL
    for (int i = 0; i < F::kGroup; ++i) out.codes[i] = wins ? found.code(x[i]) : rule.code(x[i]);
  } else {
    TB_GPU_UNROLL
    for (int i = 0; i < F::kGroup; ++i) out.codes[i] = rule.code(x[i]);
  }
  out.scale = scale_or_nan<L>(out.scale, probed);
}

/// What some groups ask of their block's floats. They may be joined in any order.
template <class L>
struct Needs {
  using Floats = typename L::Floats;

  /// Both ranges hold zero.
  Ends<L> steps;
  Ends<L> offsets;
  Floats probed{};

  TB_HD void include(const Needs& other) {
    steps.include(other.steps);
    offsets.include(other.offsets);
    probed += other.probed;
  }
};

/// Step 1. It brings `x` within bounds.
template <BlockFormat F, class L>
TB_HD Fit<L> fit_group(Group<F, L>& x, Needs<L>& needs) {
  const auto probed = probe<F, L>(x);
  const Fit<L> fit = fit_group<F, L>(x);
  needs.include({{fit.step, fit.step}, {fit.offset, fit.offset}, probed});
  return fit;
}

/// Step 2. The largest step takes the sub-scale of the largest magnitude, and likewise the offset.
template <BlockFormat F, class L>
struct BlockFloats {
  using SubScale = typename F::SubScale;
  static_assert(SubScale::kIsUniform && (SubScale::kMin == 0) == kHasOffset<F>);

  TB_HD explicit BlockFloats(const Needs<L>& needs) : probed(needs.probed) {
    const auto& [lowest, highest] = needs.steps;
    if constexpr (kHasOffset<F>) {
      scale = Half<L>::covering(highest / float{SubScale::kMax});
      min = Half<L>::covering(magnitude<L>(needs.offsets.lowest) / float{SubScale::kMax});
    } else {
      scale = Half<L>::covering((highest > -lowest ? highest : lowest) / float{SubScale::kMin});
    }
  }

  Half<L> scale;
  Half<L> min;
  typename L::Floats probed;
};

/// Step 3. Tries the integers on either side of the ideal sub-scale, and under each of them, those
/// on either side of the ideal sub-min.
template <BlockFormat F, class L>
TB_HD void encode_group(const Group<F, L>& x, const Fit<L>& fit, const BlockFloats<F, L>& block,
                        Encoded<F, L>& out) {
  using Floats = typename L::Floats;
  using Integers = Levels<typename F::SubScale, L>;
  const auto side = [](int above) { return above != 0 ? 0.5F : -0.5F; };
  const Floats ideal = fit.step * inverse_or_zero<L>(block.scale.value);
  const Floats per_min = inverse_or_zero<L>(block.min.value);
  Floats best_sub_scale{};
  Floats best_sub_min{};
  auto least_error = all<Floats>(Float32::kMax);
  TB_GPU_NO_UNROLL
  for (int trial = 0; trial < (kHasOffset<F> ? 4 : 2); ++trial) {
    const Floats sub_scale = Integers::nearest(ideal + side(trial % 2));
    const Floats step = block.scale.value * sub_scale;
    const Floats depth = (step - fit.step) * fit.mean_level - fit.offset;
    const Floats sub_min = Integers::nearest(depth * per_min + side(trial / 2));
    const Floats error =
        squared_error<F, L>(x, NearestRule<F, L>(step, -block.min.value * sub_min));
    best_sub_scale = error < least_error ? sub_scale : best_sub_scale;
    best_sub_min = error < least_error ? sub_min : best_sub_min;
    least_error = error < least_error ? error : least_error;
  }
  out.scale = scale_or_nan<L>(block.scale.bits, block.probed);
  out.min = block.min.bits;
  out.sub_scale = Integers::bits_of_nearest(best_sub_scale);
  out.sub_min = Integers::bits_of_nearest(best_sub_min);
  const NearestRule<F, L> rule(block.scale.value * best_sub_scale, -block.min.value * best_sub_min);
  TB_GPU_UNROLL
  for (int i = 0; i < F::kGroup; ++i) out.codes[i] = rule.code(x[i]);
}

/// Encodes a whole block in each lane, spoiling `x`. Calls `put(group, encoded)` for each group.
TB_CALLS_EITHER_SIDE
template <BlockFormat F, class L, bool Searches, class Put>
TB_HD void encode_block(Group<F, L> (&x)[F::kGroups], const Put& put) {
  Encoded<F, L> encoded;
  if constexpr (kHasSubScales<F>) {
    Fit<L> fits[F::kGroups];
    Needs<L> needs;
    for (int group = 0; group < F::kGroups; ++group) fits[group] = fit_group<F, L>(x[group], needs);
    const BlockFloats<F, L> block(needs);
    for (int group = 0; group < F::kGroups; ++group) {
      encode_group<F, L>(x[group], fits[group], block, encoded);
      put(group, encoded);
    }
  } else {
    encode_small_block<F, L, Searches>(x[0], encoded);
    put(0, encoded);
  }
}

/// Calls `put(place, bits)` for each piece of each field of a group. The first group brings those
/// of the block.
TB_CALLS_EITHER_SIDE
template <BlockFormat F, class L, class Put>
TB_HD void for_each_piece(int group, const Encoded<F, L>& encoded, const Put& put) {
  const auto put_field = [&](const Field& field, typename L::Ints bits) TB_INLINE_LAMBDA {
    const auto& [low, high] = field;
    if (high.count > 0) put(high, bits >> low.count);
    if (low.count > 0) put(low, high.count > 0 ? bits & static_cast<int32_t>(low.mask()) : bits);
  };
  if (group == 0) {
    put_field(F::scale(), encoded.scale);
    put_field(F::min(), encoded.min);
  }
  put_field(F::sub_scale(group), encoded.sub_scale);
  put_field(F::sub_min(group), encoded.sub_min);
  TB_UNROLL_GROUP
  for (int i = 0; i < F::kGroup; ++i) put_field(F::code(group * F::kGroup + i), encoded.codes[i]);
}

}  // namespace tightbit::gguf
