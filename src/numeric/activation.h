// The activation between an expert's two products, in float32 and to the same bits on every device.
#pragma once

#include "numeric/fused.h"
#include "tightbit/experts.h"

namespace tightbit {

/// The logit of the normal distribution function, as a minimax polynomial. With it, GELU is within
/// 1e-7 of the true one before rounding. Beyond 6 it goes on as a line.
TB_CALLS_EITHER_SIDE
template <class Math, class Value = typename Math::Value>
TB_HD Value normal_logit(Value value) {
  const Value zero{};
  const Value square = Math::least(value * value, 36.0F - zero);
  Value series = Math::fma(3.61816155e-9F - zero, square, -2.67270991e-7F - zero);
  series = Math::fma(series, square, 7.94589596e-6F - zero);
  series = Math::fma(series, square, -1.10553709e-4F - zero);
  series = Math::fma(series, square, -6.59160432e-5F - zero);
  series = Math::fma(series, square, 0.0726678297F - zero);
  return value * Math::fma(series, square, 1.59576893F - zero);
}

/// A NaN goes through every clamp. Without a gate, `up` is ignored.
TB_CALLS_EITHER_SIDE
template <class Math, class Value = typename Math::Value>
TB_HD Value activate(const Activation& activation, Value gate, Value up) {
  using enum Activation::Function;
  const Value zero{};
  const Value limit = activation.limit - zero;
  if (!activation.limits_result) gate = gate > limit ? limit : gate;
  if (activation.function == relu || activation.function == relu2) {
    gate = gate < zero ? zero : gate;
    if (activation.function == relu2) gate *= gate;
  } else if (activation.function == gelu) {
    gate *= sigmoid<Math>(normal_logit<Math>(gate));
  } else if (activation.function == gelu_tanh) {
    // (1 + tanh(y)) / 2 is sigmoid(2 * y).
    gate *= sigmoid<Math>(gate * Math::fma(gate * gate, 0.0713548163F - zero, 1.59576912F - zero));
  } else {
    gate *= sigmoid<Math>(gate * activation.alpha);
  }
  if (activation.limits_result) gate = gate > limit ? limit : gate;
  if (activation.gate == Activation::Gate::none) return gate;
  up = up > limit ? limit : up;
  return gate * ((up < -limit ? -limit : up) + activation.up_offset);
}

}  // namespace tightbit
