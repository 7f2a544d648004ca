// From tensors and a StepsDescriptor to the arguments of a decoder layer's ops.
#pragma once

#include "call.h"
#include "tightbit/detail/decoder.h"

namespace tightbit::binding {

inline Norm read_norm(Call& call, const Tensor& weight, const StepsDescriptor& steps) {
  call.require(weight.dim() == 1, "a norm's weight must have one axis, got ", weight.dim());
  return {call.rows(weight), steps.epsilon, steps.weight_offset};
}

/// Each weight's buffer is followed by those of its bias and its static scale that it has. It drops
/// from `operands` what it has read.
inline std::vector<Projection> read_projections(Call& call, std::span<const Tensor>& operands,
                                                const StepsDescriptor& steps) {
  std::vector<Projection> projections;
  projections.reserve(steps.projections.size());
  const auto take = [&]() -> const Tensor& {
    call.require(!operands.empty(), "the descriptor names more operands than there are");
    return std::exchange(operands, operands.subspan(1)).front();
  };
  for (const auto& [w, has_bias, has_scale] : steps.projections) {
    Projection& projection = projections.emplace_back(
        Projection{.w = call.packed(take(), w.packed.value_or(PackedLayout{})),
                   .round_weights = w.round_weights,
                   .round_activations = w.round_activations});
    if (has_bias) {
      const Tensor& bias = take();
      call.require(bias.dim() == 1, "a bias must have one axis, got ", bias.dim());
      projection.bias = call.view(bias);
    }
    ActivationRounding rounding{w.activations, w.x_block};
    if (has_scale) rounding.scale = call.view(take(), Fold::into_rows);
    if (w.activations != nullptr) projection.activations = rounding;
  }
  return projections;
}

/// Of [sequences, heads, rows, head size]: all rows, or else the last `tokens`.
inline Heads read_cache(Call& call, const char* name, const Tensor& cache, std::int64_t tokens,
                        bool is_whole) {
  call.require(cache.dim() == 4 && cache.size(2) >= tokens, name,
               " must be [sequences, heads, rows, head size], with a row for each of the ", tokens,
               " tokens");
  const auto sizes = cache.sizes();
  const auto strides = cache.strides();
  const DType dtype = call.dtype(cache.scalar_type());
  auto* data = static_cast<std::byte*>(cache.data_ptr());
  call.require(reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) == 0, name,
               " must start at a multiple of its element's size");
  const std::int64_t rows = is_whole ? sizes[2] : tokens;
  if (data != nullptr) data += (sizes[2] - rows) * strides[2] * size_of(dtype);
  const MutableView first{data, dtype, Shape{sizes[0], rows, sizes[3]},
                          Strides{strides[0], strides[2], strides[3]}, call.device_of(cache)};
  return {first, sizes[1], strides[1]};
}

inline std::int64_t output_columns(const FusedLinearArguments& arguments) {
  std::int64_t channels = 0;
  for (const Projection& projection : arguments.projections) channels += projection.w.layout.rows;
  const std::optional<Activation>& activation = arguments.activation;
  return activation && activation->gate != Activation::Gate::none ? channels / 2 : channels;
}

inline void run_fused_linear(Call& call, const FusedLinearArguments& arguments) {
  thread_local std::vector<std::byte> of_steps;
  thread_local std::vector<std::byte> of_product;
  detail::tuned_fused_linear(
      arguments, call.context(), [&](std::size_t bytes) { return call.workspace(bytes, of_steps); },
      [&](std::size_t bytes) { return call.workspace(bytes, of_product); });
}

}  // namespace tightbit::binding
