#include "tightbit/pack.h"

#include "ops/dispatch.h"
#include "ops/jobs.h"
#include "ops/packed.h"
#include "ops/validate.h"

namespace tightbit {
namespace {

/// What a layout id packs, a hexadecimal digit to each field.
struct Id {
  /// Raise it whenever the meaning of an id changes.
  static constexpr int kRevision = 2;
  static constexpr int kRadix = 16;

  Device::Kind kind = Device::Kind::cpu;
  int order = 0;
  Span span = Span::unknown;
  /// The id of the activations' format plus one, or 0 for floats. It takes two digits.
  int activations = 0;

  static Id of(int id) {
    const auto digit = [&](int place) { return (id >> (4 * place)) & (kRadix - 1); };
    return {digit(4) == 0 ? Device::Kind::cpu : Device::Kind::cuda, digit(3),
            static_cast<Span>(digit(2)), digit(1) * kRadix + digit(0)};
  }

  [[nodiscard]] int number() const {
    int id = kRevision;
    for (const int digit : {static_cast<int>(kind), order, static_cast<int>(span)})
      id = id * kRadix + digit;
    return id * kRadix * kRadix + activations;
  }
};

Id checked_id(const char* op, const PackedLayout& layout, const Device& device) {
  const Id id = Id::of(layout.id);
  require(id.number() == layout.id && id.kind == device.kind && id.span <= Span::fp8 &&
              id.activations <= std::ssize(formats()) &&
              id.order < std::ssize(ops::backend_for(op, device.kind).packed_orders()),
          op, "the weight must be packed for ", device,
          " by this build of tightbit, got layout id ", layout.id,
          ". Pack it again from its standard layout");
  return id;
}

int choose_order(const Backend& backend, const PackedLayout& layout, const Id& id) {
  return backend.choose_order(
      layout, id.activations == 0 ? nullptr : &formats()[id.activations - 1], id.span);
}

/// With a null `base`, only `bytes` means anything.
ops::PackedSections lay_out(const char* op, const PackedLayout& layout, const void* base,
                            const Device& device) {
  const ops::Validator check(op, device);
  const Shape values{1, layout.rows, layout.columns};
  check.format("w.", layout.format);
  check.block("w.", *layout.format, layout.block);
  check.scale_dtype("w.", *layout.format, layout.scale_dtype);
  check.require(layout.rows >= 0 && layout.columns >= 0, "w must have no negative extent, got ",
                values);
  check.require(
      layout.global_scales == 0 || layout.global_scales == 1 || layout.global_scales == layout.rows,
      "w must have 0, 1 or ", layout.rows, " global scales, got ", layout.global_scales);

  check.whole_units(*layout.format, values);

  const Backend& backend = ops::backend_for(op, device.kind);
  const Id id = checked_id(op, layout, device);
  check.require(id.order == choose_order(backend, layout, id), "layout id ", layout.id,
                " is not one for ", layout.format->name, ' ', values);
  ops::PackedSections sections{.order = backend.packed_orders()[id.order], .span = id.span};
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
  sections.stride = sections.order.panel_stride(format, layout.columns);
  const int64_t panels = ceil_div(layout.rows, sections.order.panel_rows);
  sections.codes = static_cast<uint8_t*>(next(DType::uint8, {1, panels, sections.stride}).data);
  MutableQuantizedView& tables = sections.tables;
  tables = {&format, layout.block, {sections.codes, format.data_dtype, codes, {}, device}};
  if (sections.order.grouped_columns > 0 && blocks.columns > 1) {
    sections.grouped_columns =
        ceil_div(round_up(layout.columns, sections.order.grouped_columns), layout.block.columns);
  }
  const auto next_table = [&](DType dtype) {
    if (sections.grouped_columns == 0) return next(dtype, blocks);
    MutableView table =
        next(dtype, {1, round_up(blocks.rows, kTableGroup), sections.grouped_columns});
    table.shape = blocks;
    return table;
  };
  if (!format.has_inline_scales) tables.scale = next_table(layout.scale_dtype);
  if (layout.has_zero_point) {
    check.require(format.zero_point_dtype.has_value(), format.name, " has no zero points");
    tables.zero_point = next_table(format.zero_point_dtype.value_or(DType::int32));
  }
  if (layout.global_scales > 0) {
    tables.global_scale = next(DType::float32, {1, layout.global_scales, 1});
  }
  if (format.id == kFormatId<Int8>) {
    sections.sums = static_cast<int32_t*>(next(DType::int32, {1, layout.rows, 1}).data);
  }
  const bool has_folded_scales =
      format.has_inline_scales || (format.scale_dtype != DType::float32 && blocks.columns > 1);
  if (backend.surveys() && has_folded_scales) {
    sections.units = static_cast<float*>(next(DType::float32, {1, layout.rows + 1, 1}).data);
  }
  check.require(sections.units != nullptr || base == nullptr || id.span == Span::unknown,
                "layout id ", layout.id, " is not one for ", format.name, ' ', values);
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
          .global_scales = w.global_scale ? w.global_scale->shape.rows : 0,
          .scale_dtype = w.format->has_inline_scales ? w.format->scale_dtype : w.scale.dtype};
}

std::string summary(const PackedLayout& layout) {
  return join(layout.format->name, ' ', Shape{1, layout.rows, layout.columns}, " in blocks ",
              layout.block, " of ", layout.scale_dtype, " scales",
              layout.has_zero_point ? " with" : " without", " zero points and with ",
              layout.global_scales, " global scales");
}

void check_match(const char* op, const QuantizedView& standard, const PackedView& packed) {
  const ops::Validator check(op, packed.device);
  check.on_device("", "the standard layout", standard.data.device);
  const std::string expected = summary(packed.layout);
  const std::string received = summary(describe(op, standard, packed.layout.id));
  check.require(received == expected, "the packed layout is for ", expected, ", got ", received);
}

/// Calls `copy(standard, packed)` with each pair of views that holds the same part of a table.
template <class Copy>
void for_each_table_part(const QuantizedView& standard, const ops::PackedSections& sections,
                         const Copy& copy) {
  const auto pair_up = [&](const std::optional<View>& table,
                           const std::optional<MutableView>& packed, int64_t grouped_columns) {
    if (!table || !packed || table->shape.count() == 0) return;
    if (grouped_columns == 0) return copy(ops::as_mutable(*table), *packed);
    // The groups as a batch of matrices: first the full ones, then what is left.
    const auto [batch, rows, columns] = table->shape;
    const auto part = [&](const View& view, const Strides& strides, int64_t group,
                          const Shape& shape) {
      auto* first =
          static_cast<const std::byte*>(view.data) + group * strides.batch * size_of(view.dtype);
      return ops::as_mutable({first, view.dtype, shape, strides, view.device});
    };
    const Strides plain{kTableGroup * table->strides.row, table->strides.row,
                        table->strides.column};
    const Strides grouped{kTableGroup * grouped_columns, 1, kTableGroup};
    const int64_t full = rows / kTableGroup;
    for (const auto& [group, shape] : {std::pair{int64_t{0}, Shape{full, kTableGroup, columns}},
                                       std::pair{full, Shape{1, rows % kTableGroup, columns}}}) {
      if (shape.count() > 0)
        copy(part(*table, plain, group, shape), part(*packed, grouped, group, shape));
    }
  };
  pair_up(standard.scale, sections.tables.scale, sections.grouped_columns);
  pair_up(standard.zero_point, sections.tables.zero_point, sections.grouped_columns);
  pair_up(standard.global_scale, sections.tables.global_scale, 0);
}

ops::PackedSections sections_in(const char* op, const PackedView& packed) {
  const ops::PackedSections sections = lay_out(op, packed.layout, packed.data, packed.device);
  require(packed.bytes >= sections.bytes && (packed.data != nullptr || sections.bytes == 0), op,
          "the packed buffer must hold ", sections.bytes, " bytes, got ", packed.bytes, " at ",
          packed.data);
  require(is_aligned(packed.data, kPackedAlignment), op, "the packed buffer must be aligned to ",
          kPackedAlignment, " bytes, got address ", packed.data);
  return sections;
}

}  // namespace

ops::PackedSections ops::sections_of(const char* op, const PackedView& packed) {
  const PackedSections sections = sections_in(op, packed);
  require(sections.units == nullptr || packed.layout.rows == 0 || sections.span != Span::unknown,
          op,
          "the layout must be the one that pack returned, got the one that it was given, with id ",
          packed.layout.id);
  return sections;
}

PackedLayout packed_layout(const QuantizedView& w, const Format* activations) {
  constexpr const char* kOp = "pack";
  const Device& device = w.data.device;
  PackedLayout layout = describe(kOp, w, 0);
  if (activations != nullptr) ops::Validator(kOp, device).format("activations.", activations);
  Id id{.kind = device.kind, .activations = activations == nullptr ? 0 : activations->id + 1};
  id.order = choose_order(ops::backend_for(kOp, device.kind), layout, id);
  layout.id = id.number();
  return layout;
}

std::size_t packed_bytes(const PackedLayout& layout) {
  return lay_out("pack", layout, nullptr, {Id::of(layout.id).kind, 0}).bytes;
}

PackedView pack(const QuantizedView& w, const PackedLayout& layout, std::span<std::byte> buffer,
                const Context& context) {
  constexpr const char* kOp = "pack";
  PackedView packed{layout, buffer.data(), buffer.size(), w.data.device};
  ops::PackedSections sections = sections_in(kOp, packed);
  check_match(kOp, w, packed);
  const Backend& backend = ops::backend_for(kOp, packed.device.kind);
  const Queue queue = ops::queue_for(kOp, packed.device, context);
  require(!backend.is_capturing(queue), kOp,
          "packing waits for the GPU, so it cannot be captured in a graph. Pack the weight first");

  const View& codes = w.data;
  if (sections.bytes > 0) backend.clear(buffer.first(sections.bytes), queue);
  if (sections.units != nullptr && layout.rows > 0) {
    Id id = Id::of(layout.id);
    id.span = backend.survey({ops::dequantize_job(w, {.shape = w.shape()}), sections.units}, queue);
    id.order = choose_order(backend, layout, id);
    packed.layout.id = id.number();
    sections = ops::sections_of(kOp, packed);
  }
  if (codes.shape.count() > 0)
    backend.pack_codes({ops::as_mutable(codes), sections.codes, sections.order, layout.format->id},
                       queue);
  for_each_table_part(
      w, sections, [&](const View& from, const MutableView& to) { backend.copy(from, to, queue); });
  if (sections.sums != nullptr && layout.rows > 0) backend.sum_rows(codes, sections.sums, queue);
  backend.wait(queue);
  return packed;
}

void unpack(const PackedView& w, const MutableQuantizedView& out, const Context& context) {
  constexpr const char* kOp = "unpack";
  const ops::PackedSections sections = ops::sections_of(kOp, w);
  check_match(kOp, out, w);
  const ops::Validator check(kOp, w.device);
  check.writable(out);
  if (out.global_scale) check.writable("out.global_scale", *out.global_scale);
  const Backend& backend = ops::backend_for(kOp, w.device.kind);
  const Queue queue = ops::queue_for(kOp, w.device, context);
  if (out.data.shape.count() > 0) {
    backend.unpack_codes({out.data, sections.codes, sections.order, w.layout.format->id}, queue);
  }
  for_each_table_part(out, sections, [&](const MutableView& to, const View& from) {
    backend.copy(from, to, queue);
  });
}

}  // namespace tightbit
