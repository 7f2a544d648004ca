// Splitting a token into digits and strays, and the products of those strays: see SplitChunk.
#pragma once

#include "cpu/simd/tile.h"

namespace tightbit::cpu {

/// The unit under which most values are 16-bit integers. Those reach up to the largest value,
/// unless that is so far above the mean exponent that it is better left a stray.
template <class Isa>
TB_INLINE float choose_unit(const float (&values)[kSplitColumns]) {
  using Ints = typename Isa::Ints;
  constexpr int kAboveMean = 4;
  /// Within this many binades of one, a unit times any usual scale is a normal number.
  constexpr int kReach = 60;
  /// The bits of a positive 16-bit integer below its highest.
  constexpr int kLowerBits = 14;
  Ints largest{};
  Ints sums{};
  Ints counts{};
  for (int i = 0; i < kSplitColumns; i += Isa::kLanes) {
    const Ints exponents =
        magnitudes_of<Isa>(load<typename Isa::Floats>(values + i)) >> kFloatMantissaBits;
    largest = max_of(largest, exponents);
    sums += exponents;
    counts -= exponents > 0;
  }
  const auto add = [](auto a, auto b) TB_INLINE_LAMBDA { return a + b; };
  const int count = max_of(reduce_lanes(counts, add), 1);
  const int mean = (reduce_lanes(sums, add) + count / 2) / count;
  const int top =
      min_of(reduce_lanes(largest, [](auto a, auto b) TB_INLINE_LAMBDA { return max_of(a, b); }),
             mean + kAboveMean);
  return float_of((clamped(top, kFloatBias - kReach, kFloatBias + kReach) - kLowerBits)
                  << kFloatMantissaBits);
}

/// See FloatKernels::split.
template <class Isa, class T>
void split(const void* x, int count, SplitChunk& out) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  constexpr float kLargest = INT8_MAX * kDigitBase + INT8_MAX;
  alignas(Floats) float values[kSplitColumns];
  std::memset(values + count, 0, (kSplitColumns - count) * sizeof(float));
  widen<Isa, T>(x, count, values);
  const float unit = choose_unit<Isa>(values);
  const float inverse = 1.0F / unit;

  int strays = 0;
  for (int i = 0; i < count; i += Isa::kLanes) {
    const auto floats = load<Floats>(values + i);
    const Ints nearest = Isa::round_to_ints(
        Isa::bounded(floats * inverse, splat<Floats>(-kLargest), splat<Floats>(kLargest)));
    const Ints is_stray = to_floats<Isa>(nearest) * unit != floats;
    const Ints whole = nearest & ~is_stray;
    Isa::store_bytes(out.digits[0] + i, (whole + kDigitBase / 2) >> 8);
    Isa::store_bytes(out.digits[1] + i, whole);
    if (!Isa::any_top_bit(as<typename Isa::Uchars>(is_stray))) continue;
    for (int lane = 0; lane < Isa::kLanes; ++lane) {
      out.strays[strays] = {i + lane, values[i + lane]};
      strays -= is_stray[lane];
    }
  }
  out.unit = unit;
  out.stray_count = strays;
}

/// See ProductKernels::add_stray.
template <class Decode>
void add_stray(const WeightChunk& chunk, Stray stray, float* sums) {
  using Isa = typename Decode::Isa;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  const WeightChunk w = chunk;
  const int line = stray.column / kRunNibbles * kLineBytes;
  const int shift = stray.column % kRunNibbles * 4;
  TB_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    const Ints raised = Decode{}(load<Ints>(first_run(w.panels, channel) + line) >> shift, 0);
    Floats weights = Isa::fma(to_floats<Isa>(raised & 0xFF), splat<Floats>(Decode::kUnit),
                              splat<Floats>(-Decode::kOffset * Decode::kUnit));
    if constexpr (Decode::kHasZeroPoints) weights -= load<Floats>(w.zero_points + channel);
    store(sums + channel, Isa::fma(weights * stray.value, load<Floats>(w.scales + channel),
                                   load<Floats>(sums + channel)));
  }
}

}  // namespace tightbit::cpu
