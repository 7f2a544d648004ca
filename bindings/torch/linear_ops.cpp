// linear, and the query that explains it. The schemas are in python/tightbit/_ops.py.
#include <algorithm>
#include <array>
#include <charconv>

#include "call.h"
#include "json.h"
#include "tightbit/detail/tuning.h"

namespace tightbit::binding {
namespace {

bool holds_codes(const Call& call, const Tensor& x) {
  return size_of(call.dtype(x.scalar_type())) == 1;
}

/// A float `x` with a spec is to be quantized. A spec of just a format leaves its block to the
/// library.
void read_floats(Call& call, const Tensor& x, Spec spec, const MaybeTensor& scale,
                 LinearArguments& arguments) {
  arguments.x = View(call.view(x, Fold::into_rows));
  if (spec.empty()) return;
  arguments.activations = {&call.format(spec), {}, call.view(scale, Fold::into_rows)};
  if (spec.size() > 1) arguments.activations->block = call.block(spec);
}

void require_an_axis(const Call& call, const Tensor& x) {
  call.require(x.dim() > 0, "x must have at least one axis, got a scalar");
}

/// Everything but the output.
LinearArguments read_inputs(Call& call, const Parts& x, Spec x_spec, const Parts& w, Spec w_spec,
                            const MaybeTensor& bias, bool swizzled = false) {
  require_an_axis(call, x.data);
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
    read_floats(call, x.data, x_spec, x.scale, arguments);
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

void run(Call& call, const LinearArguments& arguments, const detail::LinearExtras& extras) {
  // A CPU product that needs no more than this is so short that an allocation would show.
  constexpr std::size_t kKeptBytes = 256 * 1024;
  detail::tuned_linear(arguments, extras, call.context(), [&](std::size_t bytes) {
    if (bytes > kKeptBytes || arguments.out.device != Device::cpu()) return call.workspace(bytes);
    thread_local std::vector<std::byte> kept;
    if (kept.size() < bytes) kept = std::vector<std::byte>(bytes);
    return std::span(kept).first(bytes);
  });
}

Tensor linear_op(Tensor x, Integers x_spec, Tensor w, Integers w_spec, MaybeTensor bias,
                 ScalarType dtype, MaybeTensor x_scale, MaybeTensor x_zero_point,
                 MaybeTensor x_global_scale, MaybeTensor w_scale, MaybeTensor w_zero_point,
                 MaybeTensor w_global_scale, bool round_weights, MaybeTensor w_sums,
                 std::optional<std::int64_t> choice, bool swizzled) {
  Call call("linear", x);
  LinearArguments arguments =
      read_inputs(call, {x, x_scale, x_zero_point, x_global_scale}, x_spec,
                  {w, w_scale, w_zero_point, w_global_scale}, w_spec, bias, swizzled);
  arguments.round_weights = round_weights;
  Tensor out = attach_output(call, arguments, x, dtype);
  run(call, arguments, {call.view(w_sums), choice, swizzled});
  return out;
}

/// The spec of a packed weight and then that of `x`, from integers that each end in a space.
class DirectSpecs {
 public:
  DirectSpecs(const Call& call, std::string_view text) {
    const char* const end = text.data() + text.size();
    for (const char* next = text.data(); next != end; ++count_) {
      call.require(count_ < integers_.size(), "the specs must hold at most ", integers_.size(),
                   " integers, got '", text, "'");
      const auto [stop, error] = std::from_chars(next, end, integers_[count_]);
      call.require(error == std::errc{} && stop != end && *stop == ' ',
                   "the specs must be integers that each end in a space, got '", text, "'");
      next = stop + 1;
    }
  }

  [[nodiscard]] Spec w() const {
    return Spec(integers_).first(std::min(count_, Call::kPackedSpec));
  }
  [[nodiscard]] Spec x() const { return Spec(integers_).first(count_).subspan(w().size()); }

 private:
  std::array<std::int64_t, Call::kPackedSpec + Call::kStandardSpec> integers_{};
  std::size_t count_ = 0;
};

/// `linear` by a packed weight, in the arguments that torch passes on fastest. The output has the
/// type of a float `x`, or is bfloat16.
Tensor direct_linear_op(Tensor x, Tensor w, std::string text, MaybeTensor bias, MaybeTensor x_scale,
                        bool round_weights) {
  Call call("linear", x);
  require_an_axis(call, x);
  const DirectSpecs specs(call, text);
  LinearArguments arguments{
      .w = call.packed(w, specs.w()), .bias = call.view(bias), .round_weights = round_weights};
  const bool is_quantized = holds_codes(call, x);
  if (is_quantized) {
    arguments.x = QuantizedView(call.quantized({x, x_scale, {}, {}}, specs.x(), Fold::into_rows));
  } else {
    read_floats(call, x, specs.x(), x_scale, arguments);
  }
  Tensor out =
      attach_output(call, arguments, x, is_quantized ? ScalarType::BFloat16 : x.scalar_type());
  run(call, arguments, {});
  return out;
}

/// Every choice for this call, the default first, and its place in the tuning table; or the default
/// alone on a named target.
std::string explain_query(std::string target, Tensor x, Integers x_spec, Tensor w, Integers w_spec,
                          MaybeTensor bias, ScalarType dtype, MaybeTensor x_scale,
                          MaybeTensor x_zero_point, MaybeTensor x_global_scale, MaybeTensor w_scale,
                          MaybeTensor w_zero_point, MaybeTensor w_global_scale,
                          bool round_weights) {
  Call call("explain", x);
  LinearArguments arguments = read_inputs(call, {x, x_scale, x_zero_point, x_global_scale}, x_spec,
                                          {w, w_scale, w_zero_point, w_global_scale}, w_spec, bias);
  arguments.round_weights = round_weights;
  const Tensor out = attach_output(call, arguments, x, dtype);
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
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("_direct_linear", TORCH_BOX(&direct_linear_op));
  m.impl("_explain", TORCH_BOX(&explain_query));
}

}  // namespace tightbit::binding
