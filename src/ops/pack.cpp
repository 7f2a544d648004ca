#include "tightbit/pack.h"

#include "ops/dispatch.h"
#include "ops/packed.h"
#include "ops/validate.h"

namespace tightbit {
namespace {

// A layout id is three bytes: this revision, the kind of device, and the index of the order.
// Raise the revision whenever the meaning of an id changes.
constexpr int kRevision = 1;
constexpr int kIdRadix = 256;

int layout_id(Device::Kind kind, int order) {
  return (kRevision * kIdRadix + static_cast<int>(kind)) * kIdRadix + order;
}

Device::Kind kind_of(const PackedLayout& layout) {
  return layout.id / kIdRadix % kIdRadix == 0 ? Device::Kind::cpu : Device::Kind::cuda;
}

CodeOrder checked_order(const char* op, const PackedLayout& layout, const Device& device) {
  const std::span<const CodeOrder> orders = ops::backend_for(op, device.kind).packed_orders();
  const int64_t index = int64_t{layout.id} - layout_id(device.kind, 0);
  require(index >= 0 && index < std::ssize(orders), op, "the weight must be packed for ", device,
          " by this build of tightbit, got layout id ", layout.id,
          ". Pack it again from its standard layout");
  return orders[index];
}

/// With a null `base`, only `bytes` means anything.
ops::PackedSections lay_out(const char* op, const PackedLayout& layout, const void* base,
                            const Device& device) {
  const ops::Validator check(op, device);
  const Shape values{1, layout.rows, layout.columns};
  check.format("w.", layout.format);
  check.block("w.", layout.block);
  check.require(layout.rows >= 0 && layout.columns >= 0, "w must have no negative extent, got ",
                values);
  check.require(
      layout.global_scales == 0 || layout.global_scales == 1 || layout.global_scales == layout.rows,
      "w must have 0, 1 or ", layout.rows, " global scales, got ", layout.global_scales);

  ops::PackedSections sections{.order = checked_order(op, layout, device)};
  const auto next = [&](DType dtype, const Shape& shape) {
    sections.bytes = round_up(sections.bytes, Arena::kAlignment);
    const std::byte* start =
        base == nullptr ? nullptr : static_cast<const std::byte*>(base) + sections.bytes;
    sections.bytes += shape.count() * size_of(dtype);
    return MutableView{const_cast<std::byte*>(start), dtype, shape, row_major(shape), device};
  };

  const Format& format = *layout.format;
  const Shape codes = data_shape(format, values);
  const Shape blocks = scale_shape(layout.block, values);
  sections.stride = sections.order.panel_stride(codes.columns);
  const int64_t panels = ceil_div(layout.rows, sections.order.panel_rows);
  sections.codes = static_cast<uint8_t*>(next(DType::uint8, {1, panels, sections.stride}).data);
  MutableQuantizedView& tables = sections.tables;
  tables = {&format, layout.block, {sections.codes, format.data_dtype, codes, {}, device}};
  tables.scale = next(format.scale_dtype, blocks);
  if (layout.has_zero_point) {
    check.require(format.zero_point_dtype.has_value(), format.name, " has no zero points");
    tables.zero_point = next(format.zero_point_dtype.value_or(DType::int32), blocks);
  }
  if (layout.global_scales > 0) {
    tables.global_scale = next(DType::float32, {1, layout.global_scales, 1});
  }
  if (format.id == kFormatId<Int8>) {
    sections.sums = static_cast<int32_t*>(next(DType::int32, {1, layout.rows, 1}).data);
  }
  return sections;
}

PackedLayout describe(const char* op, const QuantizedView& w, int id) {
  const ops::Validator check(op, w.data.device);
  check.quantized("w.", w);
  const Shape shape = w.shape();
  check.require(shape.batch == 1, "w must be one matrix, got shape ", shape);
  return {.id = id,
          .format = w.format,
          .rows = shape.rows,
          .columns = shape.columns,
          .block = w.block,
          .has_zero_point = w.zero_point.has_value(),
          .global_scales = w.global_scale ? w.global_scale->shape.rows : 0};
}

std::string summary(const PackedLayout& layout) {
  return join(layout.format->name, ' ', Shape{1, layout.rows, layout.columns}, " in blocks ",
              layout.block, layout.has_zero_point ? " with" : " without", " zero points and with ",
              layout.global_scales, " global scales");
}

void check_match(const char* op, const QuantizedView& standard, const PackedView& packed) {
  const ops::Validator check(op, packed.device);
  check.on_device("", "the standard layout", standard.data.device);
  const std::string expected = summary(packed.layout);
  const std::string received = summary(describe(op, standard, packed.layout.id));
  check.require(received == expected, "the packed layout is for ", expected, ", got ", received);
}

void copy_tables(const QuantizedView& from, const MutableQuantizedView& to, const Backend& backend,
                 const Queue& queue) {
  const auto copy = [&](const std::optional<View>& table, const std::optional<MutableView>& out) {
    if (table && out && table->shape.count() > 0) backend.copy(*table, *out, queue);
  };
  copy(from.scale, to.scale);
  copy(from.zero_point, to.zero_point);
  copy(from.global_scale, to.global_scale);
}

}  // namespace

ops::PackedSections ops::sections_of(const char* op, const PackedView& packed) {
  const PackedSections sections = lay_out(op, packed.layout, packed.data, packed.device);
  require(packed.bytes >= sections.bytes && (packed.data != nullptr || sections.bytes == 0), op,
          "the packed buffer must hold ", sections.bytes, " bytes, got ", packed.bytes, " at ",
          packed.data);
  require(is_aligned(packed.data, kPackedAlignment), op, "the packed buffer must be aligned to ",
          kPackedAlignment, " bytes, got address ", packed.data);
  return sections;
}

PackedLayout packed_layout(const QuantizedView& w, const Format* activations) {
  constexpr const char* kOp = "pack";
  const Device& device = w.data.device;
  PackedLayout layout = describe(kOp, w, 0);
  if (activations != nullptr) ops::Validator(kOp, device).format("activations.", activations);
  const int order =
      ops::backend_for(kOp, device.kind).choose_order(*w.format, w.shape(), activations);
  layout.id = layout_id(device.kind, order);
  return layout;
}

std::size_t packed_bytes(const PackedLayout& layout) {
  return lay_out("pack", layout, nullptr, {kind_of(layout), 0}).bytes;
}

PackedView pack(const QuantizedView& w, const PackedLayout& layout, std::span<std::byte> buffer,
                const Context& context) {
  constexpr const char* kOp = "pack";
  const PackedView packed{layout, buffer.data(), buffer.size(), w.data.device};
  const ops::PackedSections sections = ops::sections_of(kOp, packed);
  check_match(kOp, w, packed);
  const Backend& backend = ops::backend_for(kOp, packed.device.kind);
  const Queue queue = ops::queue_for(kOp, packed.device, context);
  require(!backend.is_capturing(queue), kOp,
          "packing waits for the GPU, so it cannot be captured in a graph. Pack the weight first");

  const View& codes = w.data;
  if (codes.shape.count() > 0) {
    const MutableView standard{const_cast<void*>(codes.data), codes.dtype, codes.shape,
                               codes.strides, codes.device};
    backend.pack_codes({standard, sections.codes, sections.order}, queue);
  }
  copy_tables(w, sections.tables, backend, queue);
  if (sections.sums != nullptr && layout.rows > 0) backend.sum_rows(codes, sections.sums, queue);
  backend.wait(queue);
  return packed;
}

void unpack(const PackedView& w, const MutableQuantizedView& out, const Context& context) {
  constexpr const char* kOp = "unpack";
  const ops::PackedSections sections = ops::sections_of(kOp, w);
  check_match(kOp, out, w);
  ops::Validator(kOp, w.device).writable("out.data", out.data);
  const Backend& backend = ops::backend_for(kOp, w.device.kind);
  const Queue queue = ops::queue_for(kOp, w.device, context);
  if (out.data.shape.count() > 0) {
    backend.unpack_codes({out.data, sections.codes, sections.order}, queue);
  }
  copy_tables(sections.tables, out, backend, queue);
}

}  // namespace tightbit
