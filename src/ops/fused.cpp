#include "tightbit/producers.h"

#include "backend/fused.h"
#include "formats/registry.h"
#include "ops/dispatch.h"
#include "ops/quantize_checks.h"
#include "ops/validate.h"
#include "tightbit/detail/float_mode.h"
#include "tightbit/detail/fused.h"

namespace tightbit {
namespace {

const char* name_of(FusedOp::Kind kind) {
  return kind == FusedOp::Kind::rms_norm ? "rms_norm_quantize" : "silu_mul_quantize";
}

FusedOp checked(const RmsNorm& norm) {
  const View& x = norm.x;
  const ops::Validator check(name_of(FusedOp::Kind::rms_norm), x.device);
  check.floats("x", x);
  check.view("", "weight", norm.weight, x.dtype, {1, 1, x.shape.columns});
  check.require(norm.epsilon >= 0.0F && is_finite(norm.epsilon),
                "epsilon must be finite and not negative, got ", norm.epsilon);
  check.require(norm.residual.has_value() == norm.new_residual.has_value(),
                "residual and new_residual go together, got only ",
                norm.residual ? "residual" : "new_residual");
  if (norm.residual && norm.new_residual) {
    check.view("", "residual", *norm.residual, x.dtype, x.shape);
    check.view("", "new_residual", *norm.new_residual, x.dtype, x.shape);
    check.writable("new_residual", *norm.new_residual);
  }
  return {
      .kind = FusedOp::Kind::rms_norm,
      .x = x,
      .other = norm.residual.value_or(View{}),
      .weight = norm.weight,
      .new_residual = norm.new_residual.value_or(MutableView{}),
      .inverse_rms = {1.0F / static_cast<float>(max_of<int64_t>(x.shape.columns, 1)), norm.epsilon},
      .adds_residual = norm.residual.has_value()};
}

FusedOp checked(const SiluMul& product) {
  const View& gate = product.gate;
  const ops::Validator check(name_of(FusedOp::Kind::silu_mul), gate.device);
  check.floats("gate", gate);
  check.view("", "up", product.up, gate.dtype, gate.shape);
  return {.kind = FusedOp::Kind::silu_mul, .x = gate, .other = product.up};
}

FusedOp checked(const Producer& op, const Format* format, const detail::FusedExtras& extras) {
  FusedOp job = std::visit([](const auto& one) { return checked(one); }, op);
  const ops::Validator check(name_of(job.kind), job.x.device);
  check.format("", format);
  check.require(is_among(format->id, ByteFormats{}), "the format must be FP8 or int8, got ",
                format->name);
  job.rounds_sum = extras.rounds_sum;
  job.rounds_product = extras.rounds_product;
  return job;
}

void set_values(Quantize& job, const View& like, const float* values) {
  job.x = {values, DType::float32, like.shape, row_major(like.shape), like.device};
  job.encode.x = job.x;
}

FusedQuantize dynamic_job(const Producer& op, const MutableQuantizedView& out,
                          const QuantizeOptions& options, const detail::FusedExtras& extras) {
  const FusedOp values = checked(op, out.format, extras);
  FusedQuantize job{values, ops::checked_quantize(name_of(values.kind), values.x, out, options,
                                                  {.amax_ceiling = extras.amax_ceiling})};
  set_values(job.quantize, values.x, nullptr);
  return job;
}

FusedQuantize static_job(const Producer& op, const Format& format, const StaticScales& scales,
                         const MutableView& data, const detail::FusedExtras& extras) {
  FusedQuantize job{.values = checked(op, &format, extras), .has_given_scales = true};
  job.quantize.encode =
      ops::checked_encode(name_of(job.values.kind), job.values.x, format, scales, data);
  set_values(job.quantize, job.values.x, nullptr);
  return job;
}

/// A call's share of a workspace.
struct Scratch {
  /// Whether the back end writes the codes in one pass. If not, the values are written out first.
  bool is_fused = false;
  float* values = nullptr;
  std::byte* bytes = nullptr;
};

Scratch take_scratch(const FusedQuantize& job, const Backend& backend, const Target& target,
                     Arena& arena) {
  const int64_t count = job.values.x.shape.count();
  const auto fused = count > 0 ? backend.fused_ops().scratch_bytes(job, target) : std::nullopt;
  if (fused) return {.is_fused = true, .bytes = arena.take(*fused)};
  return {
      .values = arena.take<float>(count),
      .bytes = arena.take(job.has_given_scales ? 0 : backend.quantize_scratch_bytes(job.quantize))};
}

std::size_t workspace_bytes(const FusedQuantize& job, const Context& context) {
  const char* op = name_of(job.values.kind);
  const Queue queue = ops::queue_for(op, job.values.x.device, context);
  Arena counter;
  take_scratch(job, ops::backend_for(op, queue.device.kind), queue.target, counter);
  return counter.required_bytes();
}

void run(FusedQuantize job, const Context& context) {
  const char* op = name_of(job.values.kind);
  const Queue queue = ops::queue_for(op, job.values.x.device, context);
  const Backend& backend = ops::backend_for(op, queue.device.kind);
  Arena arena(context.workspace);
  const Scratch scratch = take_scratch(job, backend, queue.target, arena);
  ops::Validator(op, queue.device).workspace(context, arena.required_bytes());
  if (scratch.is_fused) return backend.fused_ops().write_codes(job, scratch.bytes, queue);
  set_values(job.quantize, job.values.x, scratch.values);
  const bool is_empty = job.values.x.shape.count() == 0;
  if (!is_empty) backend.fused_ops().write_values(job.values, scratch.values, queue);
  if (job.has_given_scales) {
    if (!is_empty) backend.encode(job.quantize.encode, queue);
  } else if (job.quantize.blocks.count() > 0) {
    backend.quantize(job.quantize, scratch.bytes, queue);
  }
}

}  // namespace

std::size_t fused_quantize_workspace_bytes(const Producer& op, const MutableQuantizedView& out,
                                           const QuantizeOptions& options, const Context& context) {
  return workspace_bytes(dynamic_job(op, out, options, {}), context);
}

std::size_t fused_quantize_static_workspace_bytes(const Producer& op, const Format& format,
                                                  const StaticScales& scales,
                                                  const MutableView& data, const Context& context) {
  return workspace_bytes(static_job(op, format, scales, data, {}), context);
}

void detail::fused_quantize(const Producer& op, const MutableQuantizedView& out,
                            const QuantizeOptions& options, const FusedExtras& extras,
                            const Context& context) {
  const IeeeScope ieee;
  const FusedQuantize job = dynamic_job(op, out, options, extras);
  require(!context.batch_invariant || out.block.rows == 1, name_of(job.values.kind),
          "under batch invariance, a dynamic scale must not cover several rows, got blocks ",
          out.block);
  run(job, context);
}

void detail::fused_quantize_static(const Producer& op, const Format& format,
                                   const StaticScales& scales, const MutableView& data,
                                   const FusedExtras& extras, const Context& context) {
  const IeeeScope ieee;
  run(static_job(op, format, scales, data, extras), context);
}

void fused_quantize(const Producer& op, const MutableQuantizedView& out,
                    const QuantizeOptions& options, const Context& context) {
  detail::fused_quantize(op, out, options, {}, context);
}

void fused_quantize_static(const Producer& op, const Format& format, const StaticScales& scales,
                           const MutableView& data, const Context& context) {
  detail::fused_quantize_static(op, format, scales, data, {}, context);
}

}  // namespace tightbit
