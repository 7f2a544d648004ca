// Splitting a token into high and low limbs and outliers, and the outliers' products: see
// LimbChunk.
#pragma once

#include "cpu/simd/matmul/microkernel.h"

namespace tightbit::cpu {

/// The quantum under which most values are 16-bit integers. Those reach up to the largest value,
/// unless that is so far above the mean exponent that it is better left an outlier.
template <class Isa>
TB_INLINE float choose_quantum(const float (&values)[kLimbColumns]) {
  using Ints = typename Isa::Ints;
  constexpr int kAboveMean = 4;
  /// Within this many binades of one, a quantum times any usual scale is a normal number.
  constexpr int kExponentRange = 60;
  /// The bits of a positive 16-bit integer below its highest.
  constexpr int kLowerBits = 14;
  Ints largest{};
  Ints sums{};
  Ints counts{};
  for (int i = 0; i < kLimbColumns; i += Isa::kLanes) {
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
  return float_of(
      (clamped(top, kFloatBias - kExponentRange, kFloatBias + kExponentRange) - kLowerBits)
      << kFloatMantissaBits);
}

/// See FloatKernels::split.
template <class Isa, class T>
void to_limbs(const void* x, int count, LimbChunk& out) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  constexpr float kLargest = INT8_MAX * kLimbBase + INT8_MAX;
  alignas(Floats) float values[kLimbColumns];
  std::memset(values + count, 0, (kLimbColumns - count) * sizeof(float));
  widen<Isa, T>(x, count, values);
  const float quantum = choose_quantum<Isa>(values);
  const float inverse = 1.0F / quantum;

  int outliers = 0;
  for (int i = 0; i < count; i += Isa::kLanes) {
    const auto floats = load<Floats>(values + i);
    const Ints nearest = Isa::round_to_ints(
        Isa::bounded(floats * inverse, splat<Floats>(-kLargest), splat<Floats>(kLargest)));
    const Ints is_outlier = to_floats<Isa>(nearest) * quantum != floats;
    const Ints whole = nearest & ~is_outlier;
    Isa::store_bytes(out.limbs[0] + i, (whole + kLimbBase / 2) >> 8);
    Isa::store_bytes(out.limbs[1] + i, whole);
    if (!Isa::any_top_bit(as<typename Isa::Uchars>(is_outlier))) continue;
    for (int lane = 0; lane < Isa::kLanes; ++lane) {
      out.outliers[outliers] = {i + lane, values[i + lane]};
      outliers -= is_outlier[lane];
    }
  }
  out.quantum = quantum;
  out.outlier_count = outliers;
}

/// See ProductKernels::add_outlier.
template <class Decode>
void add_outlier(const WeightChunk& chunk, Outlier outlier, float* sums) {
  using Isa = typename Decode::Isa;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  const WeightChunk w = chunk;
  const int line = outlier.column / kRunNibbles * kLineBytes;
  const int shift = outlier.column % kRunNibbles * 4;
  TB_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    const Ints raised = Decode{}(load<Ints>(first_run(w.panels, channel) + line) >> shift, 0);
    Floats weights = Isa::fma(to_floats<Isa>(raised & 0xFF), splat<Floats>(Decode::kQuantum),
                              splat<Floats>(-Decode::kOffset * Decode::kQuantum));
    if constexpr (Decode::kHasZeroPoints) weights -= load<Floats>(w.zero_points + channel);
    store(sums + channel, Isa::fma(weights * outlier.value, load<Floats>(w.scales + channel),
                                   load<Floats>(sums + channel)));
  }
}

}  // namespace tightbit::cpu
