#include "tightbit/quantize.h"

#include <algorithm>

#include "ops/dispatch.h"
#include "ops/jobs.h"
#include "ops/quantize_checks.h"
#include "ops/validate.h"
#include "tightbit/detail/extras.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

constexpr const char* kQuantize = "quantize";

void run(const char* op, const Encode& job, const Context& context) {
  const detail::IeeeScope ieee;
  const Queue queue = ops::queue_for(op, job.x.device, context);
  if (job.x.shape.count() > 0) ops::backend_for(op, queue.device.kind).encode(job, queue);
}

std::byte* take_scratch(const Quantize& job, Arena& arena) {
  return arena.take(ops::backend_for(kQuantize, job.x.device.kind).quantize_scratch_bytes(job));
}

}  // namespace

Quantize ops::checked_quantize(const char* op, const View& x, const MutableQuantizedView& out,
                               const QuantizeOptions& options,
                               const detail::QuantizeExtras& extras) {
  const Validator check(op, x.device);
  check.floats("x", x);
  check.format("out.", out.format);
  check.whole_blocks(*out.format, x.shape);
  check.quantized("out.", out);
  check.require(out.shape() == x.shape, "out must have the shape of x, ", x.shape, ", got ",
                out.shape());
  check.require(out.global_scale.has_value() == out.format->has_global_scale, out.format->name,
                " is quantized ", out.format->has_global_scale ? "with" : "without",
                " a global scale, got ", out.global_scale ? "one" : "none");
  if (out.global_scale && !options.keep_global_scale) {
    check.view("out.", "global_scale", *out.global_scale, DType::float32, {1, 1, 1});
  }
  check.writable(out);
  check.require(options.scale_rule <= ScaleRule::mse,
                "scale_rule must be absmax, ceil or mse, got ",
                static_cast<int>(options.scale_rule));
  check.require(options.scale_rule != ScaleRule::ceil || !out.format->has_inline_scales,
                "scale_rule must be absmax or mse for ", out.format->name, ", got ceil");
  check.require(extras.amax_floor >= 0.0F && is_finite(extras.amax_floor),
                "the floor on a block's magnitude must be finite and not negative, got ",
                extras.amax_floor);

  ScalePolicy policy{.rule = options.scale_rule, .amax_floor = extras.amax_floor};
  if (extras.amax_ceiling) {
    check.view("", "the ceiling on a block's magnitude", *extras.amax_ceiling, DType::float32,
               {1, 1, 1});
    policy.amax_ceiling = static_cast<const float*>(extras.amax_ceiling->data);
  }
  Quantize job = quantize_job(x, out, policy, options.keep_global_scale);
  if (extras.swizzled_scales) {
    check.swizzled("out.", out);
    job.scale.reorder(TableOrder::swizzled, job.blocks.columns);
    job.encode.scale.reorder(TableOrder::swizzled, job.blocks.columns);
  }
  return job;
}

Encode ops::checked_encode(const char* op, const View& x, const Format& format,
                           const StaticScales& scales, const MutableView& data) {
  const Validator check(op, x.device);
  check.floats("x", x);
  check.format("", &format);
  check.require(!format.has_inline_scales, format.name,
                " chooses the scales within its blocks, so it takes no static scale");
  check.whole_blocks(format, x.shape);
  check.view("", "data", data, format.data_dtype, data_shape(format, x.shape));
  check.writable("data", data);
  const QuantizedView q{&format,      scales.block,      data,
                        scales.scale, scales.zero_point, scales.global_scale};
  check.quantized("", q);
  return encode_job(x, q);
}

void cast(const View& x, const MutableView& out, const Context& context) {
  constexpr const char* kOp = "cast";
  const ops::Validator check(kOp, x.device);
  check.floats("x", x);
  check.require(out.dtype >= DType::float8_e4m3fn && out.dtype <= DType::float8_e5m2fnuz,
                "out must have one of the four FP8 dtypes, got ", out.dtype);
  check.view("", "out", out, out.dtype, x.shape);
  check.writable("out", out);
  const auto format = std::ranges::find(formats(), out.dtype, &Format::data_dtype);
  run(kOp, {.format = format->id, .x = x, .codes = out}, context);
}

std::size_t quantize_workspace_bytes(const View& x, const MutableQuantizedView& out,
                                     const QuantizeOptions& options, const Context& /*context*/) {
  Arena counter;
  take_scratch(ops::checked_quantize(kQuantize, x, out, options, {}), counter);
  return counter.required_bytes();
}

int64_t detail::swizzled_bytes(const Shape& scales) {
  return round_up(scales.rows, kSwizzleRows) * round_up(scales.columns, kSwizzleColumns);
}

void detail::quantize(const View& x, const MutableQuantizedView& out,
                      const QuantizeOptions& options, const QuantizeExtras& extras,
                      const Context& context) {
  const IeeeScope ieee;
  const Quantize job = ops::checked_quantize(kQuantize, x, out, options, extras);
  const Queue queue = ops::queue_for(kQuantize, x.device, context);
  Arena arena(context.workspace);
  std::byte* scratch = take_scratch(job, arena);
  ops::Validator(kQuantize, x.device).workspace(context, arena.required_bytes());
  if (job.blocks.count() == 0 && job.new_global_scale == nullptr) return;
  const Backend& backend = ops::backend_for(kQuantize, x.device.kind);
  if (extras.swizzled_scales && swizzled_bytes(job.blocks) > job.blocks.count()) {
    backend.clear({static_cast<std::byte*>(out.scale.data),
                   static_cast<std::size_t>(swizzled_bytes(job.blocks))},
                  queue);
  }
  backend.quantize(job, scratch, queue);
}

void quantize(const View& x, const MutableQuantizedView& out, const QuantizeOptions& options,
              const Context& context) {
  detail::quantize(x, out, options, {}, context);
}

void quantize_static(const View& x, const Format& format, const StaticScales& scales,
                     const MutableView& data, const Context& context) {
  run(kQuantize, ops::checked_encode(kQuantize, x, format, scales, data), context);
}

void dequantize(const QuantizedView& q, const MutableView& out, const Context& context) {
  constexpr const char* kOp = "dequantize";
  const ops::Validator check(kOp, q.data.device);
  check.quantized("", q);
  check.floats("out", out);
  check.view("", "out", out, out.dtype, q.shape());
  check.writable("out", out);
  const Queue queue = ops::queue_for(kOp, out.device, context);
  if (out.shape.count() == 0) return;
  const detail::IeeeScope ieee;
  ops::backend_for(kOp, out.device.kind).dequantize(ops::dequantize_job(q, out), queue);
}

}  // namespace tightbit
