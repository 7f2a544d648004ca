// grouped_linear, topk_softmax and moe. The schemas are in python/tightbit/_native/library.py.
#include "call.h"

namespace tightbit::binding {
namespace {

/// The library sees only matrices, so the numbers of axes are checked here.
void check_axes(const Call& call, const char* name, const MaybeTensor& tensor, int axes) {
  if (tensor) {
    call.require(tensor->dim() == axes, name, " must have ", axes, axes == 1 ? " axis" : " axes",
                 ", got ", tensor->dim());
  }
}

ExpertStack read_stack(Call& call, const Tensor& w, const Descriptor& descriptor,
                       const MaybeTensor& bias) {
  check_axes(call, "a bias", bias, 2);
  ExpertStack stack{call.packed(w, descriptor.packed.value_or(PackedLayout{})), call.view(bias)};
  if (descriptor.activations != nullptr)
    stack.activations = {descriptor.activations, descriptor.x_block};
  stack.round_activations = descriptor.round_activations;
  return stack;
}

Tensor grouped_linear_op(Tensor x, Tensor w, std::string text, Tensor offsets, MaybeTensor bias) {
  Call call("grouped_linear", x);
  const Descriptor descriptor = call.parse(text);
  check_axes(call, "x", x, 2);
  check_axes(call, "offsets", offsets, 1);
  GroupedLinearArguments arguments{call.view(x), read_stack(call, w, descriptor, bias),
                                   call.view(offsets)};
  Tensor out = call.allocate({arguments.x.shape.rows, arguments.experts.w.layout.rows},
                             descriptor.out_dtype.value_or(arguments.x.dtype));
  arguments.out = call.output(out);
  grouped_linear(arguments,
                 call.context(grouped_linear_workspace_bytes(arguments, call.context())));
  return out;
}

std::tuple<Tensor, Tensor> topk_softmax_op(Tensor logits, std::int64_t k, bool renormalize,
                                           bool in_float32) {
  Call call("topk_softmax", logits);
  call.require(logits.dim() > 0, "logits must have at least one axis, got a scalar");
  TopkSoftmaxArguments arguments{.logits = call.view(logits, Fold::into_rows),
                                 .renormalize = renormalize};
  const std::int64_t most =
      std::min(arguments.logits.shape.columns, TopkSoftmaxArguments::kMaxSlots);
  call.require(k >= 1 && k <= most, "k must be from 1 to ", most, ", got ", k);
  Integers sizes = sizes_of(logits);
  sizes.back() = k;
  Tensor weights = call.allocate(sizes, in_float32 ? DType::float32 : arguments.logits.dtype);
  Tensor ids = call.allocate(sizes, DType::int64);
  arguments.weights = call.output(weights, Fold::into_rows);
  arguments.ids = call.output(ids, Fold::into_rows);
  topk_softmax(arguments, call.context());
  return {weights, ids};
}

Tensor moe_op(Tensor x, Tensor gate_up, std::string gate_up_text, Tensor down,
              std::string down_text, Tensor ids, Tensor weights, std::string block_text,
              MaybeTensor gate_up_bias, MaybeTensor down_bias, MaybeTensor expert_map) {
  Call call("moe", x);
  const Descriptor second = call.parse(down_text);
  const BlockDescriptor block = parse_block_descriptor("moe", block_text);
  check_axes(call, "x", x, 2);
  check_axes(call, "ids", ids, 2);
  check_axes(call, "weights", weights, 2);
  check_axes(call, "expert_map", expert_map, 1);
  MoeArguments arguments{
      .x = call.view(x),
      .gate_up = read_stack(call, gate_up, call.parse(gate_up_text), gate_up_bias),
      .down = read_stack(call, down, second, down_bias),
      .ids = call.view(ids),
      .weights = call.view(weights),
      .activation = block.activation,
      .expert_map = call.view(expert_map),
      .weights_input = block.weights_input};
  Tensor out = call.allocate({arguments.x.shape.rows, arguments.down.w.layout.rows},
                             second.out_dtype.value_or(arguments.x.dtype));
  arguments.out = call.output(out);
  moe(arguments, call.context(moe_workspace_bytes(arguments, call.context())));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("grouped_linear", boxed<&grouped_linear_op>);
  m.impl("topk_softmax", boxed<&topk_softmax_op>);
  m.impl("moe", boxed<&moe_op>);
}

}  // namespace tightbit::binding
