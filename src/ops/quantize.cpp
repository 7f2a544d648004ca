#include "tightbit/quantize.h"

#include <algorithm>

#include "ops/dispatch.h"
#include "ops/jobs.h"
#include "ops/validate.h"
#include "tightbit/detail/extras.h"

namespace tightbit {
namespace {

constexpr const char* kQuantize = "quantize";

void run(const char* op, const Encode& job, const Context& context) {
  const Queue queue = ops::queue_for(op, job.x.device, context);
  if (job.x.shape.count() > 0) ops::backend_for(op, queue.device.kind).encode(job, queue);
}

Quantize checked_job(const View& x, const MutableQuantizedView& out, const QuantizeOptions& options,
                     const detail::AmaxBounds& bounds) {
  const ops::Validator check(kQuantize, x.device);
  check.floats("x", x);
  check.quantized("out.", out);
  check.require(out.shape() == x.shape, "out must have the shape of x, ", x.shape, ", got ",
                out.shape());
  check.require(!out.global_scale, out.format->name, " is not quantized with a global scale");
  check.writable("out.data", out.data);
  check.writable("out.scale", out.scale);
  if (out.zero_point) check.writable("out.zero_point", *out.zero_point);
  check.require(options.scale_rule <= ScaleRule::ceil, "scale_rule must be absmax or ceil, got ",
                static_cast<int>(options.scale_rule));
  check.require(bounds.floor >= 0.0F && is_finite(bounds.floor),
                "the floor on a block's magnitude must be finite and not negative, got ",
                bounds.floor);

  ScalePolicy policy{.rule = options.scale_rule, .amax_floor = bounds.floor};
  if (bounds.ceiling) {
    check.view("", "the ceiling on a block's magnitude", *bounds.ceiling, DType::float32,
               {1, 1, 1});
    policy.amax_ceiling = static_cast<const float*>(bounds.ceiling->data);
  }
  return ops::quantize_job(x, out, policy);
}

std::byte* take_scratch(const Quantize& job, Arena& arena) {
  return arena.take(ops::backend_for(kQuantize, job.x.device.kind).quantize_scratch_bytes(job));
}

}  // namespace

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
                                     const QuantizeOptions& options) {
  Arena counter;
  take_scratch(checked_job(x, out, options, {}), counter);
  return counter.required_bytes();
}

void detail::quantize(const View& x, const MutableQuantizedView& out,
                      const QuantizeOptions& options, const AmaxBounds& bounds,
                      const Context& context) {
  const Quantize job = checked_job(x, out, options, bounds);
  const Queue queue = ops::queue_for(kQuantize, x.device, context);
  Arena arena(context.workspace);
  std::byte* scratch = take_scratch(job, arena);
  ops::Validator(kQuantize, x.device).workspace(context, arena.required_bytes());
  if (job.blocks.count() == 0) return;
  ops::backend_for(kQuantize, x.device.kind).quantize(job, scratch, queue);
}

void quantize(const View& x, const MutableQuantizedView& out, const QuantizeOptions& options,
              const Context& context) {
  detail::quantize(x, out, options, {}, context);
}

void quantize_static(const View& x, const Format& format, const StaticScales& scales,
                     const MutableView& data, const Context& context) {
  const ops::Validator check(kQuantize, x.device);
  check.floats("x", x);
  check.format("", &format);
  check.scales("", format, x.shape, scales.block, scales.scale, scales.zero_point);
  check.view("", "data", data, format.data_dtype, data_shape(format, x.shape));
  check.writable("data", data);
  run(kQuantize, ops::encode_job(x, format, scales, data), context);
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
  const Dequantize job{.format = q.format->id,
                       .codes = q.data,
                       .out = out,
                       .scale = {q.scale, q.block},
                       .zero_point = {q.zero_point, q.block},
                       .global_scale = {q.global_scale, Block::row()}};
  ops::backend_for(kOp, out.device.kind).dequantize(job, queue);
}

}  // namespace tightbit
