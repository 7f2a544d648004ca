// linear, and the query that explains it. The schemas are in python/tightbit/_native/library.py.
#include <algorithm>

#include "call.h"
#include "json.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::binding {
namespace {

/// The library sees only matrices, so the rules for other axes are checked here.
void check_axes(const Call& call, const Parts& x, const MaybeTensor& bias) {
  const auto shape_of = [](const Tensor& tensor) {
    std::string text;
    for (const std::int64_t size : tensor.sizes())
      text += (text.empty() ? "" : ", ") + std::to_string(size);
    return '[' + text + ']';
  };
  call.require(x.data.dim() > 0, "x must have at least one axis, got a scalar");
  if (bias && bias->dim() != 1)
    call.require(false, "bias must be 1-D, got shape ", shape_of(*bias));
  if (x.scale && x.scale->dim() > 2 && x.scale->numel() > 1) {
    const auto leading = [](const Tensor& tensor) {
      const auto sizes = tensor.sizes();
      return std::span(sizes.data(), std::max<std::size_t>(sizes.size(), 2) - 2);
    };
    if (!std::ranges::equal(leading(*x.scale), leading(x.data))) {
      call.require(false, "the scales of x must have its leading axes, got ", shape_of(*x.scale),
                   " for x of shape ", shape_of(x.data));
    }
  }
}

/// Fills in `arguments`, and returns the new tensor that their `out` points into.
Tensor read_product(Call& call, const Descriptor& descriptor, const Parts& x, const Parts& w,
                    const MaybeTensor& bias, LinearArguments& arguments) {
  const auto codes = [&](const Parts& parts, const Format& format, Block block, Fold fold) {
    return QuantizedView(descriptor.swizzled_scales ? call.swizzled(parts, format, block)
                                                    : call.quantized(parts, format, block, fold));
  };
  check_axes(call, descriptor.swizzled_scales ? Parts{x.data, {}, {}, {}} : x, bias);
  if (descriptor.x_format != nullptr) {
    arguments.x =
        codes(x, *descriptor.x_format,
              descriptor.x_block.value_or(descriptor.x_format->default_block), Fold::into_rows);
  } else {
    call.require(
        !x.zero_point && !x.global_scale && (!x.scale || descriptor.activations != nullptr),
        "a float x takes only an activation format and a static scale");
    arguments.x = View(call.view(x.data, Fold::into_rows));
  }
  if (descriptor.activations != nullptr)
    arguments.activations = {descriptor.activations, descriptor.x_block,
                             call.view(x.scale, Fold::into_rows)};

  Integers sizes = sizes_of(x.data);
  if (descriptor.packed) {
    arguments.w = call.packed(w.data, *descriptor.packed);
    sizes.back() = descriptor.packed->rows;
  } else {
    const QuantizedView weight = codes(w, *descriptor.format, descriptor.block, Fold::into_batch);
    arguments.w = weight;
    sizes.back() = weight.shape().rows;
  }
  const auto* floats = std::get_if<View>(&arguments.x);
  Tensor out = call.allocate(
      sizes, descriptor.out_dtype.value_or(floats != nullptr ? floats->dtype : DType::bfloat16));
  arguments.out = call.output(out, Fold::into_rows);
  arguments.bias = call.view(bias);
  arguments.round_weights = descriptor.round_weights;
  arguments.round_activations = descriptor.round_activations;
  return out;
}

Tensor linear_op(Tensor x, Tensor w, std::string text, MaybeTensor bias, MaybeTensor x_scale,
                 MaybeTensor x_zero_point, MaybeTensor x_global_scale, MaybeTensor w_scale,
                 MaybeTensor w_zero_point, MaybeTensor w_global_scale, MaybeTensor w_sums) {
  Call call("linear", x);
  const Descriptor descriptor = call.parse(text);
  LinearArguments arguments;
  Tensor out = read_product(call, descriptor, {x, x_scale, x_zero_point, x_global_scale},
                            {w, w_scale, w_zero_point, w_global_scale}, bias, arguments);
  const detail::LinearExtras extras{call.view(w_sums), descriptor.choice,
                                    descriptor.swizzled_scales};
  thread_local std::vector<std::byte> kept;
  detail::tuned_linear(arguments, extras, call.context(),
                       [&](std::size_t bytes) { return call.workspace(bytes, kept); });
  return out;
}

/// Every choice for this call, the default first, and its place in the tuning table; or the default
/// alone on a named target.
std::string explain_query(std::string target, Tensor x, Tensor w, std::string text,
                          MaybeTensor bias, MaybeTensor x_scale, MaybeTensor x_zero_point,
                          MaybeTensor x_global_scale, MaybeTensor w_scale, MaybeTensor w_zero_point,
                          MaybeTensor w_global_scale) {
  Call call("explain", x);
  LinearArguments arguments;
  const Tensor out =
      read_product(call, call.parse(text), {x, x_scale, x_zero_point, x_global_scale},
                   {w, w_scale, w_zero_point, w_global_scale}, bias, arguments);
  const std::vector<Explanation> choices = target.empty()
                                               ? detail::linear_choices(arguments, call.context())
                                               : std::vector{detail::explain_on(target, arguments)};
  const auto describe = [](const Explanation& choice) {
    return Json::object({{"kernel", choice.kernel},
                         {"target", choice.target},
                         {"configuration", choice.configuration},
                         {"reason", choice.reason},
                         {"generic", choice.generic},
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
  m.impl("linear", boxed<&linear_op>);
  m.impl("_explain", boxed<&explain_query>);
}

}  // namespace tightbit::binding
