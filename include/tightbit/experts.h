// Mixtures of experts: a grouped product, and the whole routed block.
//
// A GPU reads `offsets` and `ids` itself. No launch and no workspace depends on their values, so a
// captured graph replays with new ones. Sums have a fixed order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "tightbit/linear.h"

namespace tightbit {

/// One projection of every expert.
struct ExpertStack {
  PackedView w;              ///< [E, N, K]
  std::optional<View> bias;  ///< [E, N] floats, as one matrix
  /// Empty: its input is never quantized. No two rows may share a scale, so none is static.
  std::optional<ActivationRounding> activations;
  /// As in LinearArguments.
  bool round_activations = false;
};

/// out[row] = x[row] @ w[e].T + bias[e], where group e holds the row. Rows in no group are zeros.
struct GroupedLinearArguments {
  View x;  ///< [M, K] floats, sorted by group
  ExpertStack experts;
  /// [1, E] int32 or int64: the end of each group. On a CPU, one that lies before the previous end
  /// or beyond M is an error. A GPU moves it to that bound.
  View offsets;
  MutableView out;  ///< [M, N] floats, each row contiguous
};

std::size_t grouped_linear_workspace_bytes(const GroupedLinearArguments& arguments,
                                           const Context& context = {});

void grouped_linear(const GroupedLinearArguments& arguments, const Context& context = {});

/// What lies between an expert's two products, for a gate g and an up projection u:
///
///   function(min(g, limit)) * (clamp(u, -limit, limit) + up_offset)
struct Activation {
  /// `relu2` is the square of `relu`.
  enum class Function : std::uint8_t { silu, gelu, gelu_tanh, relu, relu2 };
  /// Which rows of the first projection are the gate's. With `none`, all are, and there is no u.
  enum class Gate : std::uint8_t { first_half, even_rows, none };

  Function function = Function::silu;
  Gate gate = Gate::first_half;
  /// `silu` is g * sigmoid(alpha * g).
  float alpha = 1.0F;
  float limit = std::numeric_limits<float>::infinity();
  /// Whether the limit caps the function's result in place of its argument.
  bool limits_result = false;
  float up_offset = 0.0F;

  constexpr bool operator==(const Activation&) const = default;
};

/// Each token's k largest logits, as `ids`, and their softmax. The largest comes first, and of
/// equal ones the first. A NaN counts as the largest, and makes its token's weights NaN.
struct TopkSoftmaxArguments {
  View logits;          ///< [T, E] floats
  MutableView ids;      ///< [T, k] int64, each row contiguous
  MutableView weights;  ///< [T, k] floats, each row contiguous
  /// Whether the softmax is over the chosen logits alone, or over all.
  bool renormalize = true;

  static constexpr std::int64_t kMaxSlots = 32;
  static constexpr std::int64_t kMaxExperts = 1024;
};

void topk_softmax(const TopkSoftmaxArguments& arguments, const Context& context = {});

/// out[token] = the sum over its slots, in their order and in float32, of
///
///   weights[token, slot] * down[e](activation(gate_up[e](x[token]))),  e = ids[token, slot]
///
/// The activation's result is rounded to the dtype of `x`. An id that names no expert adds nothing.
struct MoeArguments {
  View x;               ///< [T, H] floats
  ExpertStack gate_up;  ///< [E, 2 * I, H], or [E, I, H] without a gate
  ExpertStack down;     ///< [E, N, I]
  View ids;             ///< [T, k] int32 or int64
  View weights;         ///< [T, k] floats
  MutableView out;      ///< [T, N] floats, each row contiguous
  Activation activation;
  /// [1, any] int32 or int64: for each id, its place in the stacks, or -1.
  std::optional<View> expert_map;
  /// Whether the weights multiply each expert's input in place of its output, as in Llama 4.
  bool weights_input = false;
};

/// Grows with T * k, and not with the number of experts but for four bytes each.
std::size_t moe_workspace_bytes(const MoeArguments& arguments, const Context& context = {});

void moe(const MoeArguments& arguments, const Context& context = {});

}  // namespace tightbit
