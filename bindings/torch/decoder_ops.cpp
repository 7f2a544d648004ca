// rms_norm, fused_linear, rotary_embedding and merge_attention. The schemas are in
// python/tightbit/_native/library.py.
#include "decoder_operands.h"

namespace tightbit::binding {
namespace {

std::optional<Norm> read_norm(Call& call, const MaybeTensor& weight, const StepsDescriptor& steps) {
  if (!weight) return std::nullopt;
  return binding::read_norm(call, *weight, steps);
}

View read_input(Call& call, const Tensor& x) {
  call.require(x.dim() > 0, "x must have at least one axis, got a scalar");
  return call.rows(x, Fold::into_rows);
}

Tensor rms_norm_op(Tensor x, Tensor weight, std::string text) {
  Call call("rms_norm", x);
  const View values = read_input(call, x);
  const Norm norm = binding::read_norm(call, weight, parse_steps_descriptor("rms_norm", text));
  Tensor out = call.allocate(sizes_of(x), values.dtype);
  rms_norm(values, norm, call.output(out, Fold::into_rows), call.context());
  return out;
}

Tensor fused_linear_op(Tensor x, std::vector<Tensor> operands, std::string text,
                       MaybeTensor norm_weight, MaybeTensor output_norm_weight,
                       MaybeTensor residual) {
  Call call("fused_linear", x);
  const StepsDescriptor steps = parse_steps_descriptor("fused_linear", text);
  std::span<const Tensor> rest = operands;
  const std::vector<Projection> projections = read_projections(call, rest, steps);
  FusedLinearArguments arguments{
      .x = read_input(call, x),
      .projections = projections,
      .norm = read_norm(call, norm_weight, steps),
      .activation = steps.activates_input ? std::nullopt : steps.activation,
      .output_norm = read_norm(call, output_norm_weight, steps),
      .residual_scale = steps.residual_scale,
      .input_activation = steps.activates_input ? steps.activation : std::nullopt};
  Integers sizes = sizes_of(x);
  sizes.back() = output_columns(arguments);
  if (residual) {
    call.require(sizes_of(*residual) == sizes, "residual must have the shape of the result");
    arguments.residual = call.rows(*residual, Fold::into_rows);
  }
  Tensor out = call.allocate(sizes, arguments.x.dtype);
  arguments.out = call.output(out, Fold::into_rows);
  run_fused_linear(call, arguments);
  return out;
}

/// Returns the queries, as [copies * sequences, tokens, heads, head size].
Tensor rotary_embedding_op(Tensor qkv, Tensor cos, Tensor sin, Tensor keys, Tensor values,
                           std::string text, MaybeTensor query_norm_weight,
                           MaybeTensor key_norm_weight, MaybeTensor first_row) {
  Call call("rotary_embedding", qkv);
  const StepsDescriptor steps = parse_steps_descriptor("rotary_embedding", text);
  call.require(qkv.dim() == 3 && cos.dim() == 3 && sin.dim() == 3,
               "qkv, cos and sin must be [sequences, tokens, columns], got ", qkv.dim(), ", ",
               cos.dim(), " and ", sin.dim(), " axes");
  RotaryArguments arguments{
      .qkv = call.rows(qkv),
      .cos = call.rows(cos),
      .sin = call.rows(sin),
      .rotary_size = steps.rotary_size.value_or(cos.size(2)),
      .query_norm = read_norm(call, query_norm_weight, steps),
      .key_norm = read_norm(call, key_norm_weight, steps),
      .keys = read_cache(call, "keys", keys, qkv.size(1), first_row.has_value()),
      .values = read_cache(call, "values", values, qkv.size(1), first_row.has_value()),
      .first_row = call.view(first_row, Fold::into_rows)};
  const auto [sequences, tokens, columns] = arguments.qkv.shape;
  const std::int64_t size = keys.size(3);
  const std::int64_t others = arguments.keys.count + arguments.values.count;
  call.require(size > 0 && columns % size == 0 && columns / size > others,
               "qkv must have whole heads of ", size, " columns, and more than the ", others,
               " of keys and values, got ", columns, " columns");
  const std::int64_t heads = columns / size - others;
  arguments.query_copies = steps.query_copies;
  arguments.copy_stride = std::max<std::int64_t>(sequences * tokens, 1) * heads * size;
  Tensor queries =
      call.allocate({steps.query_copies * sequences, tokens, heads, size}, arguments.qkv.dtype);
  const MutableView first{queries.data_ptr(), arguments.qkv.dtype, Shape{sequences, tokens, size},
                          Strides{tokens * heads * size, heads * size, 1}, arguments.qkv.device};
  arguments.queries = {first, heads, size};
  rotary_embedding(arguments, call.context());
  return queries;
}

/// `parts` is [parts, rows, head size], and `log_sums` [parts, rows].
Tensor merge_attention_op(Tensor parts, Tensor log_sums, MaybeTensor sinks) {
  Call call("merge_attention", parts);
  call.require(parts.dim() == 3, "parts must have 3 axes, got ", parts.dim());
  Tensor out = call.allocate({parts.size(1), parts.size(2)}, call.dtype(parts.scalar_type()));
  detail::merge_attention({call.view(parts), call.view(log_sums),
                           call.view(sinks).value_or(MutableView{}), call.output(out)},
                          call.context());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("rms_norm", boxed<&rms_norm_op>);
  m.impl("fused_linear", boxed<&fused_linear_op>);
  m.impl("merge_attention", boxed<&merge_attention_op>);
  m.impl("rotary_embedding", boxed<&rotary_embedding_op>);
}

}  // namespace tightbit::binding
