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

/// One call, and its share of a workspace.
class Plan {
 public:
  Plan(const FusedQuantize& job, const Context& context, Arena arena)
      : job_(job),
        op_(name_of(job.values.kind)),
        queue_(ops::queue_for(op_, job.values.x.device, context)),
        backend_(ops::backend_for(op_, queue_.device.kind)),
        fused_ops_(backend_.fused_ops()) {
    const int64_t count = job.values.x.shape.count();
    const auto fused = count > 0 ? fused_ops_.scratch_bytes(job, queue_.target) : std::nullopt;
    is_fused_ = fused.has_value();
    if (fused) {
      scratch_ = arena.take(*fused);
    } else {
      values_ = arena.take<float>(count);
      if (!job.has_given_scales)
        scratch_ = arena.take(backend_.quantize_scratch_bytes(job.quantize));
    }
    workspace_bytes_ = arena.required_bytes();
  }

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Context& context) const {
    ops::Validator(op_, queue_.device).workspace(context, workspace_bytes_);
    if (is_fused_) return fused_ops_.write_codes(job_, scratch_, queue_);
    Quantize rest = job_.quantize;
    set_values(rest, job_.values.x, values_);
    const bool is_empty = rest.x.shape.count() == 0;
    if (!is_empty) fused_ops_.write_values(job_.values, values_, queue_);
    if (job_.has_given_scales) {
      if (!is_empty) backend_.encode(rest.encode, queue_);
    } else if (rest.blocks.count() > 0) {
      backend_.quantize(rest, scratch_, queue_);
    }
  }

 private:
  const FusedQuantize& job_;
  const char* op_;
  Queue queue_;
  const Backend& backend_;
  const FusedOps& fused_ops_;
  bool is_fused_ = false;
  float* values_ = nullptr;
  std::byte* scratch_ = nullptr;
  std::size_t workspace_bytes_ = 0;
};

void run(const FusedQuantize& job, const Context& context) {
  Plan(job, context, Arena(context.workspace)).run(context);
}

}  // namespace

std::size_t fused_quantize_workspace_bytes(const Producer& op, const MutableQuantizedView& out,
                                           const QuantizeOptions& options, const Context& context) {
  return Plan(dynamic_job(op, out, options, {}), context, {}).workspace_bytes();
}

std::size_t fused_quantize_static_workspace_bytes(const Producer& op, const Format& format,
                                                  const StaticScales& scales,
                                                  const MutableView& data, const Context& context) {
  return Plan(static_job(op, format, scales, data, {}), context, {}).workspace_bytes();
}

void detail::fused_quantize(const Producer& op, const MutableQuantizedView& out,
                            const QuantizeOptions& options, const FusedExtras& extras,
                            const Context& context) {
  const IeeeScope ieee;
  run(dynamic_job(op, out, options, extras), context);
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
