// The rules for the arguments of `linear`.
#include "ops/jobs.h"
#include "ops/linear_call.h"
#include "ops/packed.h"
#include "ops/validate.h"

namespace tightbit::ops {
namespace {

Shape take_activations(const LinearArguments& arguments, const Validator& check, LinearCall& call) {
  if (const auto* floats = std::get_if<View>(&arguments.x)) {
    check.floats("x", *floats);
    call.x = *floats;
    call.product.x.dtype = floats->dtype;
    return floats->shape;
  }
  const auto& q = std::get<QuantizedView>(arguments.x);
  check.quantized("x.", q);
  if (const std::optional<ActivationRounding>& wanted = arguments.activations) {
    check.format("activations.", wanted->format);
    reject(kLinear, "activations applies only to a float x, got activations='",
           wanted->format->name, "' with x in ", q.format->name);
  }
  if (q.format->is_weight_only) {
    call.x_blocks = q;
    return q.shape();
  }
  call.x = q.data;
  set_tables(call.product.x, q);
  return q.shape();
}

Shape take_weight(const LinearArguments& arguments, const Validator& check, LinearCall& call) {
  Operand& w = call.product.w;
  if (const auto* q = std::get_if<QuantizedView>(&arguments.w)) {
    check.quantized("w.", *q);
    call.w = q->data;
    set_tables(w, *q);
    return q->shape();
  }
  const auto& packed = std::get<PackedView>(arguments.w);
  check.on_device("", "w", packed.device);
  const PackedSections sections = sections_of(check.op(), packed);
  set_tables(w, sections.tables);
  w.data = sections.codes;
  w.order = sections.order;
  w.stride = sections.stride;
  w.sums = sections.sums;
  w.normalizers = sections.normalizers;
  w.safe_type = sections.safe_type;
  if (sections.grouped_columns > 0) {
    w.block_scale.reorder(TableOrder::grouped, sections.grouped_columns);
    w.zero_point.reorder(TableOrder::grouped, sections.grouped_columns);
  }
  call.product.weight_is_packed = true;
  return {packed.layout.batch, packed.layout.rows, packed.layout.columns};
}

Block default_block(const ActivationRounding& quantization, const Operand& w) {
  // The blocks of NVFP4, MX and GGUF are finer than activations need.
  constexpr Block kIntegerBlock{1, 128};
  const Format& format = *quantization.format;
  if (format.has_fixed_block) return format.default_block;
  if (quantization.scale && quantization.scale->shape.count() == 1) return Block::tensor();
  if (!w.block_scale.present() && !w.is_gguf()) return Block::row();
  if (!formats()[w.format].has_fixed_block) return {1, w.block_scale.block_columns};
  return format.zero_point_dtype ? kIntegerBlock : Block::row();
}

void take_quantization(ActivationRounding quantization, const Validator& check, LinearCall& call) {
  check.format("activations.", quantization.format);
  const Format& format = *quantization.format;
  check.require(!format.is_weight_only, "activations cannot be quantized to ", format.name,
                ", which is a format for weights: use int8");
  const Block block = quantization.block.value_or(default_block(quantization, call.product.w));
  check.whole_blocks(format, call.x.shape);
  check.block("activation_", format, block);
  quantization.block = block;
  call.quantization = quantization;
  call.product.quantization = {true, !quantization.scale, call.x.dtype};

  QuantizedView planned{.format = &format,
                        .block = block,
                        .scale = {.dtype = scale_dtype_for(format, call.x.dtype),
                                  .shape = scale_shape(block, call.x.shape)}};
  if (format.has_global_scale) {
    if (quantization.scale)
      check.view("activation_", "scale", *quantization.scale, DType::float32, {1, 1, 1});
    planned.global_scale = quantization.scale.value_or(View{.shape = {1, 1, 1}});
  } else if (quantization.scale) {
    check.scales("activation_", format, call.x.shape, block, *quantization.scale, {});
    planned.scale = *quantization.scale;
  }
  set_tables(call.product.x, planned);
}

/// Each row gets the scales that it would have alone.
void scale_each_row(ActivationRounding quantization, LinearCall& call) {
  const Validator check(kLinear, call.device);
  check.require(!quantization.format->has_global_scale, "under batch invariance, ",
                quantization.format->name,
                " activations need an activation_scale, since a dynamic one depends on all rows");
  quantization.block = Block{1, quantization.block.value_or(Block::row()).columns};
  take_quantization(quantization, check, call);
}

void take_swizzle(const char* owner, const QuantizedView* q, const Validator& check,
                  Operand& operand) {
  check.require(q != nullptr, "swizzled scales need two quantized operands that are not packed");
  check.swizzled(owner, *q);
  for (ScaleTable* table : {&operand.block_scale, &operand.row_scale}) {
    table->reorder(TableOrder::swizzled, q->scale.shape.columns);
  }
}

}  // namespace

void set_tables(Operand& operand, const QuantizedView& q) {
  operand.format = q.format->id;
  operand.dtype = q.format->data_dtype;
  const ScaleTable scale = scale_table(q);
  (scale.varies_along_rows() ? operand.block_scale : operand.row_scale) = scale;
  operand.zero_point = zero_point_table(q);
  operand.global_scale = {q.global_scale, Block::row()};
}

void settle_activations(LinearCall& call, const Backend& backend, const Target& target) {
  if (target.batch_invariant && call.quantization && !call.quantization->scale)
    scale_each_row(*call.quantization, call);
  if (!call.product.may_round_activations || call.product.is_empty()) return;
  if (const Format* format = backend.activation_format(call.product, target))
    take_quantization({format}, Validator(kLinear, call.device), call);
}

LinearCall check_linear(const LinearArguments& arguments, const detail::LinearExtras& extras,
                        const char* op) {
  const MutableView& out = arguments.out;
  const Validator check(op, out.device);
  LinearCall call{.device = out.device};
  Matmul& product = call.product;

  const Shape x = take_activations(arguments, check, call);
  const Shape w = take_weight(arguments, check, call);
  check.require(x.batch == 1 && w.batch == 1, "x and w must be single matrices, got x ", x,
                " and w ", w);
  check.require(x.columns == w.columns, "x and w must have the same number of columns, got x ", x,
                " and w ", w);
  product.m = x.rows;
  product.n = w.rows;
  product.k = w.columns;
  product.may_round_weight = arguments.round_weights;
  product.may_round_activations = arguments.round_activations && !arguments.activations &&
                                  std::holds_alternative<View>(arguments.x);
  if (arguments.activations) take_quantization(*arguments.activations, check, call);

  if (extras.swizzled_scales) {
    take_swizzle("x.", std::get_if<QuantizedView>(&arguments.x), check, product.x);
    take_swizzle("w.", std::get_if<QuantizedView>(&arguments.w), check, product.w);
  }

  check.floats("out", out);
  check.view("", "out", out, out.dtype, {1, product.m, product.n});
  check.writable("out", out);
  check.require(has_contiguous_rows(out), "the rows of out must be contiguous, got strides ",
                out.strides);
  product.out = {out.data, out.dtype, product.m > 1 ? out.strides.row : product.n};

  const Shape channels{1, 1, product.n};
  if (const std::optional<View>& bias = arguments.bias) {
    check.floats("bias", *bias);
    check.require(bias->shape == channels, "bias must have one element for each of the ", product.n,
                  " rows of w, got shape ", bias->shape);
    product.bias = {bias->data, bias->dtype, bias->strides.column};
  }
  if (extras.weight_sums) {
    check.view("", "weight_sums", *extras.weight_sums, DType::int32, channels);
    check.require(product.has_integer_sums(),
                  "weight_sums needs INT8 operands with tensor or row scales, got x in ",
                  product.x.dtype, " and w in ", product.w.dtype);
    call.weight_sums = extras.weight_sums;
    product.default_x_zero_point = 1;
  }
  return call;
}

}  // namespace tightbit::ops
