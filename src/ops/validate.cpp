#include "ops/validate.h"

#include <cmath>

namespace tightbit::ops {

void Validator::on_device(const char* owner, const char* name, const Device& device) const {
  require(device == device_, "all operands must be on one device, got ", owner, name, " on ",
          device, " beside others on ", device_);
}

void Validator::view(const char* owner, const char* name, const View& view) const {
  on_device(owner, name, view.device);
  const Shape& shape = view.shape;
  require(shape.batch >= 0 && shape.rows >= 0 && shape.columns >= 0, owner, name,
          " must have no negative extent, got ", shape);
  require(view.data != nullptr || shape.count() == 0, owner, name, " of shape ", shape,
          " must have data, got a null pointer");
  require(is_aligned(view.data, size_of(view.dtype)), owner, name, " must be aligned to its ",
          view.dtype, " elements, got address ", view.data);
}

void Validator::view(const char* owner, const char* name, const View& view, DType dtype,
                     const Shape& shape) const {
  this->view(owner, name, view);
  require(view.dtype == dtype, owner, name, " must be ", dtype, ", got ", view.dtype);
  require(view.shape == shape, owner, name, " must have shape ", shape, ", got ", view.shape);
}

void Validator::floats(const char* name, const View& view) const {
  this->view("", name, view);
  require(is_float(view.dtype), name, " must be float32, float16 or bfloat16, got ", view.dtype);
}

void Validator::writable(const char* name, const MutableView& view) const {
  const auto& [batch, rows, columns] = view.shape;
  const bool overlaps = (batch > 1 && view.strides.batch == 0) ||
                        (rows > 1 && view.strides.row == 0) ||
                        (columns > 1 && view.strides.column == 0);
  require(!overlaps || view.shape.count() == 0, name, " is written, so its elements must not ",
          "overlap, got shape ", view.shape, " with strides ", view.strides);
}

void Validator::writable(const MutableQuantizedView& out) const {
  writable("out.data", out.data);
  writable("out.scale", out.scale);
  if (out.zero_point) writable("out.zero_point", *out.zero_point);
}

void Validator::activation(const Activation& activation) const {
  require(activation.function <= Activation::Function::relu2 &&
              activation.gate <= Activation::Gate::none,
          "the activation must have a known function and gate");
  require(activation.limit > 0 && std::isfinite(activation.alpha) &&
              std::isfinite(activation.up_offset),
          "the activation must have a positive limit, and a finite alpha and up_offset, got limit ",
          activation.limit, ", alpha ", activation.alpha, " and up_offset ", activation.up_offset);
}

void Validator::format(const char* owner, const Format* format) const {
  const std::span<const Format> known = formats();
  require(format != nullptr && format->id >= 0 && format->id < std::ssize(known) &&
              format == &known[format->id],
          owner, "format must point to an entry of formats(), not to a copy, got ",
          static_cast<const void*>(format));
}

void Validator::block(const char* owner, const Format& format, const Block& block) const {
  require(block.rows >= 0 && block.columns >= 0, owner, "block must have no negative extent, got ",
          block);
  require(!format.has_fixed_block || block == format.default_block, owner, "block must be ",
          format.default_block, " for ", format.name, ", got ", block);
}

void Validator::scale_dtype(const char* owner, const Format& format, DType dtype) const {
  if (dtype == format.scale_dtype || dtype == format.other_scale_dtype) return;
  // Where scales come in either 16-bit type, some checkpoints have them in float32.
  if (dtype == DType::float32 && format.other_scale_dtype) return;
  require(false, owner, "scale must be ", format.scale_dtype,
          format.other_scale_dtype ? join(", ", *format.other_scale_dtype, " or float32") : "",
          ", got ", dtype);
}

void Validator::whole_blocks(const Format& format, const Shape& values) const {
  require(values.columns % format.block_size == 0, "a row of ", format.name,
          " must hold a multiple of ", format.block_size, " values, got shape ", values);
}

void Validator::swizzled(const char* owner, const QuantizedView& q) const {
  require(q.format->has_fixed_block && !q.format->has_inline_scales && q.scale.shape.batch == 1,
          owner, "scale can be swizzled only for one matrix of NVFP4 or MX, got ", q.format->name,
          ' ', q.shape());
}

void Validator::scales(const char* owner, const Format& format, const Shape& values,
                       const Block& block, const View& scale,
                       const std::optional<View>& zero_point) const {
  this->block(owner, format, block);
  if (format.has_inline_scales) {
    require(scale.shape.count() == 0 && !zero_point, format.name,
            " has its scales within its blocks, so it takes no ", owner,
            zero_point ? "zero_point" : "scale", ", got one of shape ",
            zero_point.value_or(scale).shape);
    return;
  }
  const Shape blocks = scale_shape(block, values);
  require(scale.shape == blocks, owner, "scale must have shape ", blocks, " for block ", block,
          " of ", values, ", got ", scale.shape);
  view(owner, "scale", scale);
  scale_dtype(owner, format, scale.dtype);
  if (!zero_point) return;
  require(format.zero_point_dtype.has_value(), format.name, " has no zero points, got ", owner,
          "zero_point of shape ", zero_point->shape);
  view(owner, "zero_point", *zero_point, format.zero_point_dtype.value_or(DType::int32), blocks);
}

void Validator::quantized(const char* owner, const QuantizedView& q) const {
  format(owner, q.format);
  require(q.data.shape.columns % q.format->type_size == 0, "a row of ", q.format->name,
          " must be a multiple of ", q.format->type_size, " bytes, got ", owner, "data of shape ",
          q.data.shape);
  view(owner, "data", q.data, q.format->data_dtype, q.data.shape);
  const Shape values = q.shape();
  scales(owner, *q.format, values, q.block, q.scale, q.zero_point);
  if (!q.global_scale) return;
  const Shape& global = q.global_scale->shape;
  require((global.batch == 1 || global.batch == values.batch) &&
              (global.rows == 1 || global.rows == values.rows) && global.columns == 1,
          owner, "global_scale must broadcast against ", Shape{values.batch, values.rows, 1},
          ", got ", global);
  view(owner, "global_scale", *q.global_scale, DType::float32, global);
}

void Validator::workspace(const Context& context, std::size_t required_bytes) const {
  require(context.workspace.size() >= required_bytes, "the workspace must hold ", required_bytes,
          " bytes, got ", context.workspace.size());
}

}  // namespace tightbit::ops
