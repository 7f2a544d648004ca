#include "tightbit/pack.h"

#include "ops/dispatch.h"
#include "ops/jobs.h"
#include "ops/packed.h"
#include "ops/validate.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

PackedLayout describe(const char* op, const QuantizedView& w, int id) {
  const ops::Validator check(op, w.data.device);
  check.quantized("w.", w);
  const Shape shape = w.shape();
  return {.id = id,
          .format = w.format,
          .rows = shape.rows,
          .columns = shape.columns,
          .block = w.block,
          .has_zero_point = w.zero_point.has_value(),
          .global_scales = w.global_scale ? w.global_scale->shape.rows : 0,
          .scale_dtype = w.format->has_inline_scales ? w.format->scale_dtype : w.scale.dtype,
          .batch = shape.batch};
}

/// A table with one matrix serves all of the stack's.
QuantizedView matrix_of(QuantizedView w, int64_t index) {
  const auto select = [&](View& view) {
    if (view.shape.batch > 1 && view.shape.count() > 0)
      view.data = byte_address(view, {index, 0, 0});
    view.shape.batch = 1;
  };
  select(w.data);
  select(w.scale);
  if (w.zero_point) select(*w.zero_point);
  if (w.global_scale) select(*w.global_scale);
  return w;
}

std::string summary(const PackedLayout& layout) {
  return join(layout.format->name, ' ', Shape{layout.batch, layout.rows, layout.columns},
              " in blocks ", layout.block, " of ", layout.scale_dtype, " scales",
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

}  // namespace

PackedLayout packed_layout(const QuantizedView& w, const Format* activations) {
  constexpr const char* kOp = "pack";
  const Device& device = w.data.device;
  PackedLayout layout = describe(kOp, w, 0);
  if (activations != nullptr) ops::Validator(kOp, device).format("activations.", activations);
  layout.id = ops::first_layout_id(kOp, layout, device.kind, activations);
  return layout;
}

std::size_t packed_bytes(const PackedLayout& layout) { return ops::bytes_of("pack", layout); }

PackedView pack(const QuantizedView& w, const PackedLayout& layout, std::span<std::byte> buffer,
                const Context& context) {
  constexpr const char* kOp = "pack";
  PackedView packed{layout, buffer.data(), buffer.size(), w.data.device};
  const ops::PackedSections first = ops::sections_to_fill(kOp, packed);
  check_match(kOp, w, packed);
  const Backend& backend = ops::backend_for(kOp, packed.device.kind);
  const Queue queue = ops::queue_for(kOp, packed.device, context);
  require(!backend.is_capturing(queue), kOp,
          "packing waits for the GPU, so it cannot be captured in a graph. Pack the weight first");

  const detail::IeeeScope ieee;
  const auto for_each_matrix = [&](const auto& body) {
    for (int64_t index = 0; index < layout.batch; ++index)
      body(matrix_of(w, index), ops::sections_to_fill(kOp, ops::matrix_of(kOp, packed, index)));
  };
  if (first.bytes > 0) backend.clear(buffer.first(first.bytes), queue);
  if (first.normalizers != nullptr && layout.batch * layout.rows > 0) {
    SafeType widest = SafeType::fp8;
    for_each_matrix([&](const QuantizedView& matrix, const ops::PackedSections& sections) {
      const Dequantize job = ops::dequantize_job(matrix, {.shape = matrix.shape()});
      widest = min_of(widest, backend.analyze_range({job, sections.normalizers}, queue));
    });
    packed.layout.id = ops::analyzed_layout_id(backend, layout, widest);
  }
  for_each_matrix([&](const QuantizedView& matrix, const ops::PackedSections& sections) {
    const View& codes = matrix.data;
    if (codes.shape.count() > 0)
      backend.pack_codes(
          {ops::as_mutable(codes), sections.codes, sections.order, layout.format->id}, queue);
    for_each_table_part(matrix, sections, [&](const View& from, const MutableView& to) {
      backend.copy(from, to, queue);
    });
    if (sections.sums != nullptr && layout.rows > 0) backend.sum_rows(codes, sections.sums, queue);
  });
  backend.wait(queue);
  return packed;
}

void unpack(const PackedView& w, const MutableQuantizedView& out, const Context& context) {
  constexpr const char* kOp = "unpack";
  ops::sections_of(kOp, w);
  check_match(kOp, out, w);
  const ops::Validator check(kOp, w.device);
  check.writable(out);
  if (out.global_scale) check.writable("out.global_scale", *out.global_scale);
  const Backend& backend = ops::backend_for(kOp, w.device.kind);
  const Queue queue = ops::queue_for(kOp, w.device, context);
  const detail::IeeeScope ieee;
  for (int64_t index = 0; index < w.layout.batch; ++index) {
    const QuantizedView matrix = matrix_of(out, index);
    const ops::PackedSections sections = ops::sections_of(kOp, ops::matrix_of(kOp, w, index));
    if (matrix.data.shape.count() > 0) {
      backend.unpack_codes(
          {ops::as_mutable(matrix.data), sections.codes, sections.order, w.layout.format->id},
          queue);
    }
    for_each_table_part(matrix, sections, [&](const MutableView& to, const View& from) {
      backend.copy(from, to, queue);
    });
  }
}

}  // namespace tightbit
