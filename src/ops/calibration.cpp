#include "tightbit/detail/calibration.h"

#include "backend/panel.h"
#include "ops/dispatch.h"
#include "ops/jobs.h"
#include "ops/validate.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

constexpr const char* kOp = "encode_panel";

void check_panel(const detail::PanelOperands& panel, const MutableQuantizedView& out) {
  const ops::Validator check(kOp, panel.values.device);
  check.quantized("out.", out);
  check.writable(out);
  const Shape shape = out.shape();
  const int64_t width = panel.values.shape.columns;
  check.require(shape.batch == 1 && width <= shape.columns, "out must be one matrix of at least ",
                width, " columns, got ", shape);
  const auto rows = [&](const char* name, const View& view, DType dtype, int64_t count) {
    check.view("", name, view, dtype, {1, count, width});
    check.require(has_contiguous_rows(view), name, " must have contiguous rows");
  };
  rows("values", panel.values, DType::float32, shape.rows);
  check.writable("values", panel.values);
  rows("columns", panel.columns, DType::int32, 1);
  rows("importance", panel.importance, DType::float32, 1);
  if (panel.feedback) rows("feedback", *panel.feedback, DType::float32, width);
  check.require(panel.group >= 0, "group must not be negative, got ", panel.group);
  check.require(!panel.feedback || panel.group <= detail::kWidestCompensatedGroup,
                "with feedback, group must be at most ", detail::kWidestCompensatedGroup, ", got ",
                panel.group);
  check.require(
      panel.group == 0 || out.format->has_inline_scales || out.scale.shape.rows == shape.rows,
      "scales that several rows share cannot be chosen again, got group=", panel.group);
  check.require(!out.format->has_inline_scales || !out.global_scale, out.format->name,
                " must have no global scale here");
}

}  // namespace

void detail::encode_panel(const PanelOperands& panel, const MutableQuantizedView& out,
                          const Context& context) {
  check_panel(panel, out);
  const Queue queue = ops::queue_for(kOp, panel.values.device, context);
  if (panel.values.shape.count() == 0) return;
  const Format& format = *out.format;
  const Panel job{
      .format = format.id,
      .values = panel.values,
      .columns = static_cast<const int32_t*>(panel.columns.data),
      .last_column = out.shape().columns - 1,
      .importance = static_cast<const float*>(panel.importance.data),
      .feedback = panel.feedback ? static_cast<const float*>(panel.feedback->data) : nullptr,
      .feedback_stride = panel.feedback ? panel.feedback->strides.row : 0,
      .group = panel.group,
      .codes = out.data,
      .scale = {out.scale, out.block, ops::scale_entries(format, out.scale.dtype)},
      .zero_point = {out.zero_point, out.block, ops::zero_point_entries(format)},
      .global_scale = {QuantizedView(out).global_scale, Block::row()}};
  const IeeeScope ieee;
  ops::backend_for(kOp, queue.device.kind).encode_panel(job, queue);
}

}  // namespace tightbit
