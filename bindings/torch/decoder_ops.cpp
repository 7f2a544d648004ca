// rms_norm, fused_linear and rotary_embedding. The schemas are in
// python/tightbit/_native/library.py.
#include "call.h"
#include "tightbit/detail/decoder.h"

namespace tightbit::binding {
namespace {

Norm read_norm(Call& call, const Tensor& weight, const StepsDescriptor& steps) {
  call.require(weight.dim() == 1, "a norm's weight must have one axis, got ", weight.dim());
  return {call.rows(weight), steps.epsilon, steps.weight_offset};
}

std::optional<Norm> read_norm(Call& call, const MaybeTensor& weight, const StepsDescriptor& steps) {
  if (!weight) return std::nullopt;
  return read_norm(call, *weight, steps);
}

View read_input(Call& call, const Tensor& x) {
  call.require(x.dim() > 0, "x must have at least one axis, got a scalar");
  return call.rows(x, Fold::into_rows);
}

Tensor rms_norm_op(Tensor x, Tensor weight, std::string text) {
  Call call("rms_norm", x);
  const View values = read_input(call, x);
  const Norm norm = read_norm(call, weight, parse_steps_descriptor("rms_norm", text));
  Tensor out = call.allocate(sizes_of(x), values.dtype);
  rms_norm(values, norm, call.output(out, Fold::into_rows), call.context());
  return out;
}

/// Each weight's buffer is followed by those of its bias and its static scale that it has.
std::vector<Projection> read_projections(Call& call, const std::vector<Tensor>& operands,
                                         const StepsDescriptor& steps) {
  std::vector<Projection> projections;
  projections.reserve(steps.projections.size());
  auto next = operands.begin();
  const auto take = [&]() -> const Tensor& {
    call.require(next != operands.end(), "the descriptor names more operands than there are");
    return *next++;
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

Tensor fused_linear_op(Tensor x, std::vector<Tensor> operands, std::string text,
                       MaybeTensor norm_weight, MaybeTensor output_norm_weight,
                       MaybeTensor residual) {
  Call call("fused_linear", x);
  const StepsDescriptor steps = parse_steps_descriptor("fused_linear", text);
  const std::vector<Projection> projections = read_projections(call, operands, steps);
  FusedLinearArguments arguments{.x = read_input(call, x),
                                 .projections = projections,
                                 .norm = read_norm(call, norm_weight, steps),
                                 .activation = steps.activation,
                                 .output_norm = read_norm(call, output_norm_weight, steps),
                                 .residual_scale = steps.residual_scale};
  Integers sizes = sizes_of(x);
  sizes.back() = 0;
  for (const Projection& projection : projections) sizes.back() += projection.w.layout.rows;
  if (steps.activation && steps.activation->gate != Activation::Gate::none) sizes.back() /= 2;
  if (residual) {
    call.require(sizes_of(*residual) == sizes, "residual must have the shape of the result");
    arguments.residual = call.rows(*residual, Fold::into_rows);
  }
  Tensor out = call.allocate(sizes, arguments.x.dtype);
  arguments.out = call.output(out, Fold::into_rows);
  thread_local std::vector<std::byte> of_steps;
  thread_local std::vector<std::byte> of_product;
  detail::tuned_fused_linear(
      arguments, call.context(), [&](std::size_t bytes) { return call.workspace(bytes, of_steps); },
      [&](std::size_t bytes) { return call.workspace(bytes, of_product); });
  return out;
}

/// The last `tokens` rows of [sequences, heads, rows, head size].
Heads read_cache(Call& call, const char* name, const Tensor& cache, std::int64_t tokens) {
  call.require(cache.dim() == 4 && cache.size(2) >= tokens, name,
               " must be [sequences, heads, rows, head size], with a row for each of the ", tokens,
               " tokens");
  const auto sizes = cache.sizes();
  const auto strides = cache.strides();
  const DType dtype = call.dtype(cache.scalar_type());
  auto* data = static_cast<std::byte*>(cache.data_ptr());
  call.require(reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) == 0, name,
               " must start at a multiple of its element's size");
  if (data != nullptr) data += (sizes[2] - tokens) * strides[2] * size_of(dtype);
  const MutableView first{data, dtype, Shape{sizes[0], tokens, sizes[3]},
                          Strides{strides[0], strides[2], strides[3]}, call.device_of(cache)};
  return {first, sizes[1], strides[1]};
}

/// Returns the queries, as [sequences, tokens, heads, head size].
Tensor rotary_embedding_op(Tensor qkv, Tensor cos, Tensor sin, Tensor keys, Tensor values,
                           std::string text, MaybeTensor query_norm_weight,
                           MaybeTensor key_norm_weight) {
  Call call("rotary_embedding", qkv);
  const StepsDescriptor steps = parse_steps_descriptor("rotary_embedding", text);
  call.require(qkv.dim() == 3 && cos.dim() == 3 && sin.dim() == 3,
               "qkv, cos and sin must be [sequences, tokens, columns], got ", qkv.dim(), ", ",
               cos.dim(), " and ", sin.dim(), " axes");
  RotaryArguments arguments{.qkv = call.rows(qkv),
                            .cos = call.rows(cos),
                            .sin = call.rows(sin),
                            .rotary_size = steps.rotary_size.value_or(cos.size(2)),
                            .query_norm = read_norm(call, query_norm_weight, steps),
                            .key_norm = read_norm(call, key_norm_weight, steps),
                            .keys = read_cache(call, "keys", keys, qkv.size(1)),
                            .values = read_cache(call, "values", values, qkv.size(1))};
  const auto [sequences, tokens, columns] = arguments.qkv.shape;
  const std::int64_t size = keys.size(3);
  const std::int64_t others = arguments.keys.count + arguments.values.count;
  call.require(size > 0 && columns % size == 0 && columns / size > others,
               "qkv must have whole heads of ", size, " columns, and more than the ", others,
               " of keys and values, got ", columns, " columns");
  const std::int64_t heads = columns / size - others;
  Tensor queries = call.allocate({sequences, tokens, heads, size}, arguments.qkv.dtype);
  const MutableView first{queries.data_ptr(), arguments.qkv.dtype, Shape{sequences, tokens, size},
                          Strides{tokens * heads * size, heads * size, 1}, arguments.qkv.device};
  arguments.queries = {first, heads, size};
  rotary_embedding(arguments, call.context());
  return queries;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("rms_norm", boxed<&rms_norm_op>);
  m.impl("fused_linear", boxed<&fused_linear_op>);
  m.impl("rotary_embedding", boxed<&rotary_embedding_op>);
}

}  // namespace tightbit::binding
