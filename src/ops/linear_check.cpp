// The rules for the arguments of `linear`.
#include "ops/linear_call.h"
#include "ops/packed.h"
#include "ops/validate.h"

namespace tightbit::ops {
namespace {

void set_tables(Operand& operand, const QuantizedView& q) {
  operand.format = q.format->id;
  operand.dtype = q.format->data_dtype;
  set_scale(operand, q.scale, q.block);
  operand.zero_point = {q.zero_point, q.block};
  operand.global_scale = {q.global_scale, Block::row()};
}

Shape take_activations(const LinearArguments& arguments, const Validator& check, LinearCall& call) {
  if (const auto* floats = std::get_if<View>(&arguments.x)) {
    check.floats("x", *floats);
    call.x = *floats;
    call.product.x.dtype = floats->dtype;
    return floats->shape;
  }
  const auto& q = std::get<QuantizedView>(arguments.x);
  check.quantized("x.", q);
  check.require(!arguments.activations, "activations applies only to a float x, got x in ",
                q.format->name);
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
  const PackedSections sections = sections_of(kLinear, packed);
  set_tables(w, sections.tables);
  w.data = sections.codes;
  w.order = sections.order;
  w.stride = sections.stride;
  w.sums = sections.sums;
  call.product.weight_is_packed = true;
  return sections.tables.shape();
}

void take_rounding(ActivationRounding rounding, const Validator& check, LinearCall& call) {
  check.format("activations.", rounding.format);
  const ScaleTable& weight_scale = call.product.w.block_scale;
  const Block suits_weight{1, weight_scale.present() ? weight_scale.block_columns : Block::kWhole};
  const bool one_scale = rounding.scale && rounding.scale->shape.count() == 1;
  const Block block = rounding.block.value_or(one_scale ? Block::tensor() : suits_weight);
  check.block("activation_", block);
  if (rounding.scale) {
    check.scales("activation_", *rounding.format, call.x.shape, block, *rounding.scale, {});
  }
  rounding.block = block;
  call.rounding = rounding;

  Operand& x = call.product.x;
  x.format = rounding.format->id;
  x.dtype = rounding.format->data_dtype;
  set_scale(x, rounding.scale.value_or(View{.shape = scale_shape(block, call.x.shape)}), block);
}

}  // namespace

void set_scale(Operand& operand, const View& scale, const Block& block) {
  const ScaleTable table(scale, block);
  (table.varies_along_rows() ? operand.block_scale : operand.row_scale) = table;
}

LinearCall check_linear(const LinearArguments& arguments, const detail::LinearExtras& extras) {
  const MutableView& out = arguments.out;
  const Validator check(kLinear, out.device);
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
  if (arguments.activations) take_rounding(*arguments.activations, check, call);

  check.floats("out", out);
  check.view("", "out", out, out.dtype, {1, product.m, product.n});
  check.writable("out", out);
  check.require(has_contiguous_rows(out), "the rows of out must be contiguous, got strides ",
                out.strides);
  product.out = {out.data, out.dtype, product.m > 1 ? out.strides.row : product.n};

  const Shape channels{1, 1, product.n};
  if (const std::optional<View>& bias = arguments.bias) {
    check.floats("bias", *bias);
    check.view("", "bias", *bias, bias->dtype, channels);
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
