// linear, and the query that explains it. The schemas are in python/tightbit/_ops.py.
#include "call.h"
#include "json.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::binding {
namespace {

bool holds_codes(const Call& call, const Tensor& x) {
  return size_of(call.dtype(x.scalar_type())) == 1;
}

/// Everything but the output. A float `x` with a spec is to be quantized; a spec of just a format
/// leaves its block to the library.
LinearArguments read_inputs(Call& call, const Parts& x, const Integers& x_spec, const Parts& w,
                            const Integers& w_spec, const MaybeTensor& bias,
                            bool swizzled = false) {
  call.require(x.data.dim() > 0, "x must have at least one axis, got a scalar");
  LinearArguments arguments{.bias = call.view(bias)};
  if (swizzled) {
    arguments.x = QuantizedView(call.swizzled(x, x_spec));
    arguments.w = QuantizedView(call.swizzled(w, w_spec));
    return arguments;
  }
  if (holds_codes(call, x.data) && !x_spec.empty()) {
    arguments.x = QuantizedView(call.quantized(x, x_spec, Fold::into_rows));
  } else {
    call.require(!x.zero_point && !x.global_scale && (!x.scale || !x_spec.empty()),
                 "a float x takes only an activation format and a static scale");
    arguments.x = View(call.view(x.data, Fold::into_rows));
    if (!x_spec.empty()) {
      arguments.activations = {&call.format(x_spec), {}, call.view(x.scale, Fold::into_rows)};
      if (x_spec.size() > 1) arguments.activations->block = call.block(x_spec);
    }
  }
  if (w_spec.size() == Call::kPackedSpec) {
    arguments.w = call.packed(w.data, w_spec);
  } else {
    arguments.w = QuantizedView(call.quantized(w, w_spec));
  }
  return arguments;
}

Tensor attach_output(Call& call, LinearArguments& arguments, const Tensor& x, ScalarType dtype) {
  const auto* packed = std::get_if<PackedView>(&arguments.w);
  Integers sizes = sizes_of(x);
  sizes.back() =
      packed != nullptr ? packed->layout.rows : std::get<QuantizedView>(arguments.w).shape().rows;
  call.require(sizes.back() >= 0, "w must have no negative extent, got ", sizes.back(), " rows");
  Tensor out = call.allocate(sizes, call.dtype(dtype));
  arguments.out = call.output(out, Fold::into_rows);
  return out;
}

Tensor linear_op(Tensor x, Integers x_spec, Tensor w, Integers w_spec, MaybeTensor bias,
                 ScalarType dtype, MaybeTensor x_scale, MaybeTensor x_zero_point,
                 MaybeTensor x_global_scale, MaybeTensor w_scale, MaybeTensor w_zero_point,
                 MaybeTensor w_global_scale, MaybeTensor w_sums, std::optional<std::int64_t> choice,
                 bool swizzled) {
  Call call("linear", x);
  LinearArguments arguments =
      read_inputs(call, {x, x_scale, x_zero_point, x_global_scale}, x_spec,
                  {w, w_scale, w_zero_point, w_global_scale}, w_spec, bias, swizzled);
  Tensor out = attach_output(call, arguments, x, dtype);
  const detail::LinearExtras extras{call.view(w_sums), choice, swizzled};
  detail::tuned_linear(arguments, extras, call.context(),
                       [&](std::size_t bytes) { return call.context(bytes).workspace; });
  return out;
}

/// Every choice for this call, the default first, and its place in the tuning table; or the default
/// alone on a named target.
std::string explain_query(std::string target, Tensor x, Integers x_spec, Tensor w, Integers w_spec,
                          MaybeTensor bias, ScalarType dtype, MaybeTensor x_scale,
                          MaybeTensor x_zero_point, MaybeTensor x_global_scale, MaybeTensor w_scale,
                          MaybeTensor w_zero_point, MaybeTensor w_global_scale) {
  Call call("explain", x);
  LinearArguments arguments = read_inputs(call, {x, x_scale, x_zero_point, x_global_scale}, x_spec,
                                          {w, w_scale, w_zero_point, w_global_scale}, w_spec, bias);
  const Tensor out = attach_output(call, arguments, x, dtype);
  const std::vector<Explanation> choices = target.empty()
                                               ? detail::linear_choices(arguments, call.context())
                                               : std::vector{detail::explain_on(target, arguments)};
  const auto describe = [](const Explanation& choice) {
    return Json::object({{"kernel", choice.kernel},
                         {"target", choice.target},
                         {"configuration", choice.configuration},
                         {"reason", choice.reason},
                         {"tuned", choice.tuned},
                         {"workspace_bytes", choice.workspace_bytes}});
  };
  const auto [slot, measured] =
      target.empty() ? detail::linear_tuning(arguments, call.context()) : detail::LinearTuning{};
  const Json place =
      Json::object({{"device", slot.device}, {"product", slot.product}, {"bucket", slot.bucket}});
  return Json::object({{"choices", Json::array(choices, describe)},
                       {"slot", place},
                       {"measured", measured.value_or(-1)}})
      .text();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("_explain", TORCH_BOX(&explain_query));
}

}  // namespace tightbit::binding
