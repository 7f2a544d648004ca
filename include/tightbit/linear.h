// out = x @ w.T + bias
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <variant>

#include "tightbit/context.h"
#include "tightbit/format.h"
#include "tightbit/pack.h"

namespace tightbit {

/// Asks for float activations to be quantized on the fly, for 8-bit dot products.
struct ActivationRounding {
  const Format* format = nullptr;
  /// Empty: the format's fixed block, the tensor under a one-element `scale`, or else a segment of
  /// a row that suits the weight.
  std::optional<Block> block;
  /// Makes the quantization static. For a format that `has_global_scale`, it is that.
  /// In INT8, INT4 and MXFP4, a NaN or an infinity in `x` then makes its row of the output NaN.
  std::optional<View> scale;
};

/// The operands of one product. All are single matrices (batch 1) on one device.
struct LinearArguments {
  std::variant<View, QuantizedView> x;        ///< [M, K]
  std::variant<QuantizedView, PackedView> w;  ///< [N, K]
  MutableView out;                            ///< [M, N] floats, each row contiguous
  std::optional<View> bias;                   ///< [1, N] floats
  /// Empty: `x` is never quantized.
  std::optional<ActivationRounding> activations;
  /// Allows a faster path that rounds the weight's values to 8 bits.
  bool round_weights = false;
  /// Allows a faster path that rounds a float `x` to 8 bits, where there are enough tokens for that
  /// to pay. It counts only without `activations`.
  bool round_activations = false;
};

/// Depends on shapes, strides, alignment and the executor's thread count, never on values.
std::size_t linear_workspace_bytes(const LinearArguments& arguments, const Context& context = {});

void linear(const LinearArguments& arguments, const Context& context = {});

struct Explanation {
  std::string kernel;
  std::string target;
  std::string configuration;
  std::string reason;
  /// Whether this is the generic kernel, which is correct for every pair of operands but slow.
  bool generic = false;
  std::size_t workspace_bytes = 0;
};

/// What `linear` would run for these arguments, and why. Reads and writes none of them.
Explanation explain(const LinearArguments& arguments, const Context& context = {});

}  // namespace tightbit
