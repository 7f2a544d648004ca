#include "ops/packed.h"

#include "ops/dispatch.h"
#include "ops/validate.h"

namespace tightbit::ops {
namespace {

/// What a layout id packs, a hexadecimal digit to each field.
struct Id {
  /// Raise it whenever the meaning of an id changes.
  static constexpr int kRevision = 3;
  static constexpr int kRadix = 16;

  Device::Kind kind = Device::Kind::cpu;
  int order = 0;
  SafeType safe_type = SafeType::unknown;
  /// The id of the activations' format plus one, or 0 for floats. It takes two digits.
  int activations = 0;

  static Id of(int id) {
    const auto digit = [&](int place) { return (id >> (4 * place)) & (kRadix - 1); };
    return {digit(4) == 0 ? Device::Kind::cpu : Device::Kind::cuda, digit(3),
            static_cast<SafeType>(digit(2)), digit(1) * kRadix + digit(0)};
  }

  [[nodiscard]] int number() const {
    int id = kRevision;
    for (const int digit : {static_cast<int>(kind), order, static_cast<int>(safe_type)})
      id = id * kRadix + digit;
    return id * kRadix * kRadix + activations;
  }
};

Id checked_id(const char* op, const PackedLayout& layout, const Device& device) {
  const Id id = Id::of(layout.id);
  require(id.number() == layout.id && id.kind == device.kind && id.safe_type <= SafeType::fp8 &&
              id.activations <= std::ssize(formats()) &&
              id.order < std::ssize(backend_for(op, device.kind).packed_orders()),
          op, "the weight must be packed for ", device,
          " by this build of tightbit, got layout id ", layout.id,
          ". Pack it again from its standard layout");
  return id;
}

int choose_order(const Backend& backend, const PackedLayout& layout, const Id& id) {
  return backend.choose_order(
      layout, id.activations == 0 ? nullptr : &formats()[id.activations - 1], id.safe_type);
}

/// With a null `base`, only `bytes` means anything.
PackedSections lay_out(const char* op, const PackedLayout& layout, const void* base,
                       const Device& device) {
  const Validator check(op, device);
  const Shape values{1, layout.rows, layout.columns};
  check.format("w.", layout.format);
  check.block("w.", *layout.format, layout.block);
  check.scale_dtype("w.", *layout.format, layout.scale_dtype);
  check.require(layout.batch >= 0 && layout.rows >= 0 && layout.columns >= 0,
                "w must have no negative extent, got ",
                Shape{layout.batch, layout.rows, layout.columns});
  check.require(
      layout.global_scales == 0 || layout.global_scales == 1 || layout.global_scales == layout.rows,
      "w must have 0, 1 or ", layout.rows, " global scales, got ", layout.global_scales);

  check.whole_blocks(*layout.format, values);

  const Backend& backend = backend_for(op, device.kind);
  const Id id = checked_id(op, layout, device);
  check.require(id.order == choose_order(backend, layout, id), "layout id ", layout.id,
                " is not one for ", layout.format->name, ' ', values);
  PackedSections sections{.order = backend.packed_orders()[id.order], .safe_type = id.safe_type};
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
      format.has_inline_scales || (!is_among(format.id, ByteFormats{}) && blocks.columns > 1);
  if (backend.analyzes_ranges() && has_folded_scales) {
    sections.normalizers = static_cast<float*>(next(DType::float32, {1, layout.rows + 1, 1}).data);
  }
  check.require(
      sections.normalizers != nullptr || base == nullptr || id.safe_type == SafeType::unknown,
      "layout id ", layout.id, " is not one for ", format.name, ' ', values);
  if (layout.batch != 1)
    sections.bytes = round_up(sections.bytes, Arena::kAlignment) * layout.batch;
  return sections;
}

}  // namespace

int first_layout_id(const char* op, const PackedLayout& layout, Device::Kind kind,
                    const Format* activations) {
  Id id{.kind = kind, .activations = activations == nullptr ? 0 : activations->id + 1};
  id.order = choose_order(backend_for(op, kind), layout, id);
  return id.number();
}

int analyzed_layout_id(const Backend& backend, const PackedLayout& layout, SafeType safe_type) {
  Id id = Id::of(layout.id);
  id.safe_type = safe_type;
  id.order = choose_order(backend, layout, id);
  return id.number();
}

std::size_t bytes_of(const char* op, const PackedLayout& layout) {
  return lay_out(op, layout, nullptr, {Id::of(layout.id).kind, 0}).bytes;
}

int64_t matrix_bytes(const char* op, PackedLayout layout) {
  layout.batch = 1;
  return static_cast<int64_t>(round_up(bytes_of(op, layout), Arena::kAlignment));
}

PackedView matrix_of(const char* op, PackedView stack, int64_t index) {
  const std::size_t bytes = sections_to_fill(op, stack).bytes / stack.layout.batch;
  stack.data = static_cast<const std::byte*>(stack.data) + index * bytes;
  stack.bytes = bytes;
  stack.layout.batch = 1;
  return stack;
}

PackedSections sections_to_fill(const char* op, const PackedView& packed) {
  const PackedSections sections = lay_out(op, packed.layout, packed.data, packed.device);
  require(packed.bytes >= sections.bytes && (packed.data != nullptr || sections.bytes == 0), op,
          "the packed buffer must hold ", sections.bytes, " bytes, got ", packed.bytes, " at ",
          packed.data);
  require(is_aligned(packed.data, kPackedAlignment), op, "the packed buffer must be aligned to ",
          kPackedAlignment, " bytes, got address ", packed.data);
  return sections;
}

PackedSections sections_of(const char* op, const PackedView& packed) {
  const PackedSections sections = sections_to_fill(op, packed);
  require(sections.normalizers == nullptr || packed.layout.batch * packed.layout.rows == 0 ||
              sections.safe_type != SafeType::unknown,
          op,
          "the layout must be the one that pack returned, got the one that it was given, with id ",
          packed.layout.id);
  return sections;
}

}  // namespace tightbit::ops
