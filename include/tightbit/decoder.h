// The steps of a transformer's decoder layer, but for attention itself:
//
//   fused_linear(norm; q, k, v) -> rotary_embedding -> attention -> fused_linear(o; residual)
//   fused_linear(norm; gate, up; activation) -> fused_linear(down; residual)
//
// In each call all floats have the dtype of its input, and contiguous rows. Norms, activations and
// rotations work in float32 and round once, to the same bits on every device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tightbit/experts.h"
#include "tightbit/linear.h"

namespace tightbit {

/// x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset) along each row.
struct Norm {
  View weight;  ///< [1, columns]
  float epsilon = 1e-6F;
  /// Gemma's is one.
  float weight_offset = 0.0F;
};

/// `x` and `out` are single matrices of one shape.
void rms_norm(const View& x, const Norm& norm, const MutableView& out, const Context& context = {});

/// One weight, with the options of LinearArguments.
struct Projection {
  PackedView w;
  std::optional<View> bias;
  std::optional<ActivationRounding> activations;
  bool round_weights = false;
  bool round_activations = false;
};

/// With y for the products of norm(x) by all the projections, side by side:
///
///   out = residual + residual_scale * output_norm(activation(y))
///
/// An empty step is left out. The projections may differ in format.
struct FusedLinearArguments {
  View x;  ///< [M, K]
  std::span<const Projection> projections;
  MutableView out;
  std::optional<Norm> norm;
  std::optional<Activation> activation;
  std::optional<Norm> output_norm;
  std::optional<View> residual;
  float residual_scale = 1.0F;
  /// On a GPU, in place of `norm`. With a gate x is then [M, 2 * K]. For many tokens whose
  /// activations are quantized, this is faster than the previous call's `activation`.
  std::optional<Activation> input_activation;
};

std::size_t fused_linear_workspace_bytes(const FusedLinearArguments& arguments,
                                         const Context& context = {});

void fused_linear(const FusedLinearArguments& arguments, const Context& context = {});

/// Attention's heads, each [sequences, tokens, head size], at equal distances.
struct Heads {
  MutableView first;
  std::int64_t count = 0;
  /// In elements.
  std::int64_t stride = 0;
};

/// Deals each token's projections out to the heads. Queries and keys are normalized, if they have
/// norms, and then rotated: of a head's first `rotary_size` columns, each in the first half pairs
/// with its match in the second.
struct RotaryArguments {
  /// [sequences, tokens, columns]: all heads of the queries, of the keys, and of the values.
  View qkv;
  /// [sequences or 1, tokens, rotary_size], or half as wide if both of a pair share an entry.
  View cos;
  View sin;
  std::int64_t rotary_size = 0;
  /// Of one head, which may then have up to kMaxNormalizedHead columns.
  std::optional<Norm> query_norm;
  std::optional<Norm> key_norm;
  Heads queries;
  /// The queries are written so many times, this many elements apart: once for each part of an
  /// attention that is split along its keys.
  std::int64_t query_copies = 1;
  std::int64_t copy_stride = 0;
  /// These may be the new rows of a cache.
  Heads keys;
  Heads values;
  /// One int32 or int64, which a GPU reads itself. With it, `keys` and `values` have all the rows
  /// of a cache, and the tokens go there from this row on. Any that fall outside are not written.
  std::optional<View> first_row;

  static constexpr std::int64_t kMaxNormalizedHead = 512;
};

void rotary_embedding(const RotaryArguments& arguments, const Context& context = {});

}  // namespace tightbit
