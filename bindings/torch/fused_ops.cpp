// The fused ops. The schemas are in python/tightbit/_native/library.py.
//
// With a weight, the op is the norm of `x`, and `other` is any residual. Without one, `x` is
// the gate and `other` is what it multiplies.
#include <tuple>

#include "call.h"
#include "tightbit/detail/float_mode.h"
#include "tightbit/detail/fused.h"

namespace tightbit::binding {
namespace {

const char* op_name(const MaybeTensor& weight) {
  return weight ? "rms_norm_quantize" : "silu_mul_quantize";
}

float to_float(double value) {
  const detail::IeeeScope ieee;
  // A compiler may move arithmetic across a change of mode, but no volatile access.
  const volatile double wide = value;
  const volatile auto narrow = static_cast<float>(wide);
  return narrow;
}

Producer op_of(Call& call, const Tensor& x, const MaybeTensor& other, const MaybeTensor& weight,
               double epsilon, const MaybeTensor& new_residual) {
  if (!weight) return SiluMul{call.view(x), call.view(other).value_or(MutableView{})};
  RmsNorm norm{call.view(x), call.view(*weight), to_float(epsilon), call.view(other)};
  if (new_residual) norm.new_residual = call.output(*new_residual);
  return norm;
}

void run_dynamic(Call& call, const Producer& op, const MutableQuantizedView& out,
                 const QuantizeOptions& options, const detail::FusedExtras& extras) {
  const std::size_t bytes = fused_quantize_workspace_bytes(op, out, options, call.context());
  detail::fused_quantize(op, out, options, extras, call.context(bytes));
}

void run_static(Call& call, const Producer& op, const Format& format, const StaticScales& scales,
                const MutableView& data, const detail::FusedExtras& extras) {
  const std::size_t bytes =
      fused_quantize_static_workspace_bytes(op, format, scales, data, call.context());
  detail::fused_quantize_static(op, format, scales, data, extras, call.context(bytes));
}

/// Data, scale, zero point and new residual. Those that are not made here are empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> fused_quantize_op(
    Tensor x, MaybeTensor other, MaybeTensor weight, double epsilon, std::string text,
    bool symmetric, std::int64_t rule, MaybeTensor given_scale, MaybeTensor given_zero_point) {
  Call call(op_name(weight), x);
  const Descriptor codes = call.parse(text);
  const Format& format = *codes.format;
  const View values = call.view(x);
  const Integers none{0};
  const Integers blocks = given_scale ? none : sizes_for(x, scale_shape(codes.block, values.shape));
  const bool adds = weight && other;
  Tensor data = call.allocate(sizes_of(x), format.data_dtype);
  Tensor scale = call.allocate(blocks, DType::float32);
  Tensor zero_point = call.allocate(symmetric ? none : blocks, DType::int32);
  Tensor new_residual = call.allocate(adds ? sizes_of(x) : none, values.dtype);
  const Producer op = op_of(call, x, other, weight, epsilon, adds ? new_residual : MaybeTensor{});
  if (given_scale) {
    run_static(call, op, format,
               {codes.block, call.view(*given_scale), call.view(given_zero_point)},
               call.output(data), {});
  } else {
    const MaybeTensor used_zero_point = symmetric ? MaybeTensor{} : zero_point;
    run_dynamic(call, op, call.quantized({data, scale, used_zero_point, {}}, codes),
                {static_cast<ScaleRule>(rule)}, {});
  }
  return {data, scale, zero_point, new_residual};
}

/// Chooses `new_scale`, unless there is a `given_scale`. Adds to `residual` in place.
void fused_quantize_into_op(Tensor data, MaybeTensor new_scale, MaybeTensor residual, Tensor x,
                            MaybeTensor up, MaybeTensor weight, double epsilon, std::string text,
                            MaybeTensor given_scale, MaybeTensor amax_ceiling, bool rounds_sum,
                            bool rounds_product) {
  Call call(op_name(weight), x);
  const Descriptor codes = call.parse(text);
  const Format& format = *codes.format;
  const Producer op = op_of(call, x, weight ? residual : up, weight, epsilon, residual);
  const MutableView out = Call::as_codes(call.output(data), format);
  const detail::FusedExtras extras{rounds_sum, rounds_product, call.view(amax_ceiling)};
  if (given_scale) {
    run_static(call, op, format, {codes.block, call.view(*given_scale)}, out, extras);
  } else {
    const MutableView scale = new_scale ? call.output(*new_scale) : MutableView{};
    run_dynamic(call, op, {&format, codes.block, out, scale}, {}, extras);
  }
  call.finish();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("fused_quantize", boxed<&fused_quantize_op>);
  m.impl("fused_quantize_into", boxed<&fused_quantize_into_op>);
}

}  // namespace tightbit::binding
