// Moving and adding up codes.
#include <algorithm>
#include <array>
#include <cstring>

#include "base/parallel.h"
#include "cpu/backend.h"
#include "cpu/isa/targets.h"
#include "cpu/pack/gguf_panels.h"
#include "reference/kernels.h"

namespace tightbit::cpu {
namespace {

/// The second is for weights with a scale for each row: those of a group's channels lie together.
/// The third is for GGUF's blocks.
constexpr std::array kOrders{kPackedOrder,
                             [] {
                               CodeOrder order = kPackedOrder;
                               order.grouped_columns = 1;
                               return order;
                             }(),
                             kGgufPanelOrder};
static_assert(kTableGroup == kGroupChannels);

/// Calls `body(first row's codes, rows, panel)` for each panel.
template <class Body>
void for_each_panel(const Reorder& job, const Queue& queue, const Body& body) {
  const Shape& shape = job.standard.shape;
  const int64_t stride = job.order.panel_stride(shape.columns);
  const int64_t panels = ceil_div(shape.rows, kPanelChannels);
  parallel_for_each(*queue.executor, panels, stride, [&](int64_t panel) {
    const int64_t row = panel * kPanelChannels;
    body(element<uint8_t>(job.standard, {0, row, 0}),
         static_cast<int>(min_of<int64_t>(kPanelChannels, shape.rows - row)),
         job.packed + panel * stride);
  });
}

template <class Byte>
GgufRows<Byte> block_rows(const MutableView& standard, Byte* first, int count) {
  return {first, standard.strides.row, standard.strides.column, count, standard.shape.columns};
}

}  // namespace

void CpuBackend::copy(const View& from, const MutableView& to, const Queue& queue) const {
  if (!has_contiguous_rows(from) || !has_contiguous_rows(to)) {
    return reference::copy(from, to, *queue.executor);
  }
  const Shape& shape = from.shape;
  const int64_t size = size_of(from.dtype);
  parallel_for_each(*queue.executor, shape.batch * shape.rows, shape.columns, [&](int64_t row) {
    const Position at = row_position(shape, row);
    std::memcpy(byte_address(to, at), byte_address(from, at), shape.columns * size);
  });
}

void CpuBackend::clear(std::span<std::byte> bytes, const Queue& /*queue*/) const {
  std::ranges::fill(bytes, std::byte{});
}

void CpuBackend::sum_rows(const View& codes, int32_t* sums, const Queue& queue) const {
  if (!has_contiguous_rows(codes) || codes.shape.columns == 0) {
    return reference::sum_rows(codes, sums, *queue.executor);
  }
  const auto sum_codes = kernels_for(queue.target).sum_codes;
  const Shape& shape = codes.shape;
  parallel_for_each(*queue.executor, shape.rows, shape.columns, [&](int64_t row) {
    sums[row] = sum_codes(element<int8_t>(codes, {0, row, 0}), shape.columns);
  });
}

std::span<const CodeOrder> CpuBackend::packed_orders() const { return kOrders; }

int CpuBackend::choose_order(const PackedLayout& weight, const Format* /*activations*/,
                             SafeType /*safe_type*/) const {
  if (weight.format->has_inline_scales) return 2;
  return weight.block.rows == 1 ? 1 : 0;
}

void CpuBackend::pack_codes(const Reorder& job, const Queue& queue) const {
  const MutableView& standard = job.standard;
  if (is_gguf(job.format)) {
    return for_each_panel(job, queue, [&](const uint8_t* rows, int count, uint8_t* panel) {
      pack_gguf_panel(job.format, block_rows(standard, rows, count), panel);
    });
  }
  if (!has_contiguous_rows(standard)) return reference::pack_codes(job, *queue.executor);
  const auto pack_panel = kernels_for(queue.target).pack_panel;
  for_each_panel(job, queue, [&](const uint8_t* rows, int count, uint8_t* panel) {
    pack_panel(rows, standard.strides.row, count, standard.shape.columns, panel);
  });
}

void CpuBackend::unpack_codes(const Reorder& job, const Queue& queue) const {
  const MutableView& standard = job.standard;
  if (is_gguf(job.format)) {
    return for_each_panel(job, queue, [&](uint8_t* rows, int count, const uint8_t* panel) {
      unpack_gguf_panel(job.format, panel, block_rows(standard, rows, count));
    });
  }
  if (!has_contiguous_rows(standard)) return reference::unpack_codes(job, *queue.executor);
  const auto unpack_panel = kernels_for(queue.target).unpack_panel;
  for_each_panel(job, queue, [&](uint8_t* rows, int count, const uint8_t* panel) {
    unpack_panel(panel, count, standard.shape.columns, rows, standard.strides.row);
  });
}

}  // namespace tightbit::cpu
