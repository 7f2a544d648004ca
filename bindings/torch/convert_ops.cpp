// cast, quantize, dequantize, pack and unpack. The schemas are in
// python/tightbit/_native/library.py.
#include <tuple>

#include "call.h"
#include "tightbit/detail/calibration.h"
#include "tightbit/detail/extras.h"

namespace tightbit::binding {
namespace {

void run_quantize(Call& call, const View& x, const MutableQuantizedView& out,
                  const QuantizeOptions& options, const detail::QuantizeExtras& extras) {
  detail::quantize(x, out, options, extras,
                   call.context(quantize_workspace_bytes(x, out, options, call.context())));
}

Tensor cast_op(Tensor x, std::string format) {
  Call call("cast", x);
  Tensor out = call.allocate(sizes_of(x), format_named(format).data_dtype);
  cast(call.view(x), call.output(out), call.context());
  return out;
}

/// Data, scale, zero point and global scale. Those that are not chosen here are empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> quantize_op(Tensor x, std::string text, bool symmetric,
                                                       std::int64_t rule,
                                                       MaybeTensor global_scale) {
  Call call("quantize", x);
  const Descriptor codes = call.parse(text);
  const Format& format = *codes.format;
  const View values = call.view(x);
  const Integers blocks =
      format.has_inline_scales ? Integers{0} : sizes_for(x, scale_shape(codes.block, values.shape));
  const bool chooses_global = format.has_global_scale && !global_scale;
  Tensor data = call.allocate(sizes_for(x, data_shape(format, values.shape)), format.data_dtype);
  Tensor scale = call.allocate(
      blocks, values.dtype == format.other_scale_dtype ? values.dtype : format.scale_dtype);
  Tensor zero_point = call.allocate(symmetric ? Integers{0} : blocks,
                                    format.zero_point_dtype.value_or(DType::int32));
  Tensor chosen =
      call.allocate(chooses_global ? Integers(blocks.size(), 1) : Integers{0}, DType::float32);
  const MaybeTensor used_zero_point = symmetric ? MaybeTensor{} : zero_point;
  const MaybeTensor used_global = chooses_global ? chosen : global_scale;
  run_quantize(call, values, call.quantized({data, scale, used_zero_point, used_global}, codes),
               {static_cast<ScaleRule>(rule), !chooses_global}, {});
  return {data, scale, zero_point, chosen};
}

void quantize_into_op(Tensor data, Tensor scale, Tensor x, std::string text, std::int64_t rule,
                      double amax_floor, MaybeTensor amax_ceiling, MaybeTensor global_scale,
                      bool swizzled) {
  Call call("quantize", x);
  const Descriptor codes = call.parse(text);
  const Format& format = *codes.format;
  const Fold fold = swizzled ? Fold::into_rows : Fold::into_batch;
  const MutableQuantizedView out{
      .format = &format,
      .block = codes.block,
      .data = Call::as_codes(call.output(data, fold), format),
      .scale = swizzled ? call.swizzled({data, scale, {}, {}}, format, codes.block).scale
                        : call.output(scale),
      .global_scale = call.view(global_scale)};
  run_quantize(call, call.view(x, fold), out,
               {static_cast<ScaleRule>(rule), /*keep_global_scale=*/true},
               {static_cast<float>(amax_floor), call.view(amax_ceiling), swizzled});
  call.finish();
}

void quantize_static_into_op(Tensor data, Tensor x, Tensor scale, MaybeTensor zero_point,
                             std::string text) {
  Call call("quantize", x);
  const Descriptor codes = call.parse(text);
  const Format& format = *codes.format;
  quantize_static(call.view(x), format, {codes.block, call.view(scale), call.view(zero_point)},
                  Call::as_codes(call.output(data), format), call.context());
  call.finish();
}

Tensor quantize_static_op(Tensor x, Tensor scale, MaybeTensor zero_point, std::string text) {
  Call call("quantize", x);
  const Format& format = *call.parse(text).format;
  Tensor data =
      call.allocate(sizes_for(x, data_shape(format, call.view(x).shape)), format.data_dtype);
  quantize_static_into_op(data, x, scale, zero_point, text);
  return data;
}

void encode_panel_query(Tensor values, Tensor columns, Tensor importance, MaybeTensor feedback,
                        std::int64_t group, Tensor data, MaybeTensor scale, MaybeTensor zero_point,
                        MaybeTensor global_scale, std::string text) {
  Call call("encode_panel", values);
  detail::encode_panel(
      {call.output(values), call.view(columns), call.view(importance), call.view(feedback), group},
      call.quantized({data, scale, zero_point, global_scale}, call.parse(text)), call.context());
  call.finish();
}

Tensor dequantize_op(Tensor data, MaybeTensor scale, MaybeTensor zero_point,
                     MaybeTensor global_scale, std::string text, ScalarType dtype) {
  Call call("dequantize", data);
  const QuantizedView q = call.quantized({data, scale, zero_point, global_scale}, call.parse(text));
  Tensor out = call.allocate(sizes_for(data, q.shape()), call.dtype(dtype));
  dequantize(q, call.output(out), call.context());
  return out;
}

void dequantize_into_op(Tensor out, Tensor data, MaybeTensor scale, MaybeTensor zero_point,
                        MaybeTensor global_scale, std::string text) {
  Call call("dequantize", data);
  const QuantizedView q = call.quantized({data, scale, zero_point, global_scale}, call.parse(text));
  dequantize(q, call.output(out), call.context());
  call.finish();
}

std::int64_t packed_bytes_query(Tensor data, MaybeTensor scale, MaybeTensor zero_point,
                                MaybeTensor global_scale, std::string text) {
  Call call("pack", data);
  const Descriptor codes = call.parse(text);
  const QuantizedView w = call.quantized({data, scale, zero_point, global_scale}, codes);
  return static_cast<std::int64_t>(packed_bytes(packed_layout(w, codes.activations)));
}

/// Returns the descriptor that goes with the filled buffer.
std::string pack_query(Tensor buffer, Tensor data, MaybeTensor scale, MaybeTensor zero_point,
                       MaybeTensor global_scale, std::string text) {
  Call call("pack", data);
  const Descriptor codes = call.parse(text);
  const QuantizedView w = call.quantized({data, scale, zero_point, global_scale}, codes);
  const PackedView packed = call.packed(buffer, packed_layout(w, codes.activations));
  call.require(packed.device == w.data.device, "the buffer must be on the device of the weight");
  const std::span bytes(static_cast<std::byte*>(buffer.data_ptr()), packed.bytes);
  return describe(pack(w, packed.layout, bytes, call.context()).layout);
}

void unpack_into_op(Tensor data, MaybeTensor scale, MaybeTensor zero_point,
                    MaybeTensor global_scale, Tensor buffer, std::string text) {
  Call call("unpack", buffer);
  const Descriptor codes = call.parse(text);
  unpack(call.packed(buffer, codes.packed.value_or(PackedLayout{})),
         call.quantized({data, scale, zero_point, global_scale}, codes), call.context());
}

Tensor read_floor_op(Tensor bytes) {
  Call call("read_floor", bytes);
  call.require(bytes.is_contiguous(), "the bytes must be contiguous");
  View row = call.view(bytes);
  row = View::matrix(row.data, row.dtype, 1, bytes.numel(), row.device);
  Tensor checksums = call.allocate({detail::kReadFloorParts}, DType::int32);
  detail::read_floor(row, call.output(checksums), call.context());
  return checksums;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("cast", boxed<&cast_op>);
  m.impl("quantize", boxed<&quantize_op>);
  m.impl("quantize_into", boxed<&quantize_into_op>);
  m.impl("quantize_static", boxed<&quantize_static_op>);
  m.impl("quantize_static_into", boxed<&quantize_static_into_op>);
  m.impl("_encode_panel", boxed<&encode_panel_query>);
  m.impl("dequantize", boxed<&dequantize_op>);
  m.impl("dequantize_into", boxed<&dequantize_into_op>);
  m.impl("_packed_bytes", boxed<&packed_bytes_query>);
  m.impl("_pack", boxed<&pack_query>);
  m.impl("unpack_into", boxed<&unpack_into_op>);
  m.impl("read_floor", boxed<&read_floor_op>);
}

}  // namespace tightbit::binding
