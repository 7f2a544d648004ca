// From blocks' ranges to their scales, and the errors by which the "mse" rule chooses.
#pragma once

#include "cpu/simd/convert/convert.h"
#include "formats/scale_search.h"

namespace tightbit::cpu {

/// Follows `choose_scaling` for E4M3 scales and the usual policy, which the compiler would
/// vectorize with every special case of the codec.
template <class Isa, class F>
TB_INLINE typename Isa::Floats choose_e4m3_scales(typename Isa::Floats lowest,
                                                  typename Isa::Floats highest, float amax_floor,
                                                  float global_scale) {
  using Floats = typename Isa::Floats;
  const auto largest = max_of(magnitudes_of<Isa>(lowest), magnitudes_of<Isa>(highest));
  const Floats amax = max_of(as<Floats>(largest), splat<Floats>(amax_floor));
  const Floats step = Isa::bounded(amax / F::kQMax / global_scale,
                                   splat<Floats>(E4m3::kMinSubnormal), splat<Floats>(E4m3::kMax));
  return largest < int32_t{kFloatInfinityBits}
             ? Rounding<Isa, E4m3>(as<typename Isa::Ints>(step)).value()
             : splat<Floats>(float_of(kFloatNanBits));
}

template <class Isa, class F>
void choose_scalings(const Ranges& __restrict ranges, int count, const ScalePolicy& policy,
                     float global_scale, Scalings& __restrict out) {
  using Floats = typename Isa::Floats;
  int i = 0;
  const auto choose_rest = [&](const ScalePolicy rules) TB_INLINE_LAMBDA {
    for (; i < count; ++i) {
      const Scaling scaling =
          choose_scaling<F>({ranges.lowest[i], ranges.highest[i]}, rules, global_scale);
      out.scales[i] = scaling.scale;
      out.zero_points[i] = scaling.zero_point;
    }
  };
  // The compiler vectorizes the loop once it knows that the policy is the usual one.
  if (policy.rule != ScaleRule::ceil && policy.symmetric && policy.amax_ceiling == nullptr &&
      !policy.float16_scales) {
    for (; F::kScaleCoding == ScaleCoding::e4m3 && i + Isa::kLanes <= count; i += Isa::kLanes) {
      store(out.scales + i, choose_e4m3_scales<Isa, F>(load<Floats>(ranges.lowest + i),
                                                       load<Floats>(ranges.highest + i),
                                                       policy.amax_floor, global_scale));
      store(out.zero_points + i, typename Isa::Ints{});
    }
    choose_rest({.amax_floor = policy.amax_floor});
  } else {
    choose_rest(policy);
  }
}

/// Follows ScaleSearch::squared_error. A small float's error is the same for both signs.
template <class Isa, class F>
TB_INLINE typename Isa::Ints squared_errors(typename Isa::Floats values, float divisor,
                                            int32_t zero_point, float error_factor) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  Floats code;
  if constexpr (F::kIsInteger) {
    code = round_to_code<Isa, F>(values / divisor, zero_point) - kRounder;
  } else if constexpr (kIsNf4<F>) {
    code = Nf4Codec<Isa>::nearest(numbers_of(values / divisor));
  } else {
    values = as<Floats>(magnitudes_of<Isa>(values));
    divisor = __builtin_fabsf(divisor);
    code = Rounding<Isa, typename F::Element>(magnitudes_of<Isa>(values / divisor)).value();
  }
  const Ints error = magnitudes_of<Isa>((code * divisor - values) * error_factor);
  const Ints bounded = min_of(error, as<Ints>(splat<Floats>(ScaleSearch<F>::kErrorSteps)));
  const Ints whole = as<Ints>(as<Floats>(bounded) + kRounder) - as<int32_t>(kRounder);
  return whole * whole;
}

/// The values are widened once for all the candidates, and padded with zeros, which have no error.
template <class Isa, class F, class T>
void add_errors(const void* x, int64_t count, Trial& trial) {
  using Ints = typename Isa::Ints;
  using Uints = typename Isa::Uints;
  const auto add = [](Ints a, Ints b) { return as<Ints>(as<Uints>(a) + as<Uints>(b)); };
  typename Isa::Floats values[Trial::kMaxValues / Isa::kLanes];
  for (int64_t first = 0; first < count; first += Trial::kMaxValues) {
    const auto piece = static_cast<int>(min_of<int64_t>(Trial::kMaxValues, count - first));
    const int vectors = ceil_div(piece, Isa::kLanes);
    values[vectors - 1] = typename Isa::Floats{};
    widen<Isa, T>(static_cast<const typename T::Storage*>(x) + first, piece,
                  reinterpret_cast<float*>(values));
    for (int batch = 0; batch < trial.candidates; batch += Isa::kLanes) {
      const int candidates = min_of(Isa::kLanes, trial.candidates - batch);
      Ints sums[Isa::kLanes];
      TB_UNROLL
      for (Ints& sum : sums) sum = Ints{};
      for (int c = 0; c < candidates; ++c) {
        const auto [scale, zero_point] = trial.scalings[batch + c];
        Ints sum{};
        for (int v = 0; v < vectors; ++v) {
          sum += squared_errors<Isa, F>(values[v], scale * trial.global_scale, zero_point,
                                        trial.error_factor);
        }
        sums[c] = sum;
      }
      const auto totals = as<Uints>(reduce_each<Isa>(sums, add));
      for (int c = 0; c < Isa::kLanes; ++c) trial.errors[batch + c] += totals[c];
    }
  }
}

}  // namespace tightbit::cpu
