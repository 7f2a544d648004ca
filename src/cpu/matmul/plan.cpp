#include "cpu/matmul/plan.h"

#include <bit>

namespace tightbit::cpu {
namespace {

int choose_chunk_columns(bool expands, const ProductKernels& loops) {
  const int columns = kChunkSteps * loops.step_values;
  return !expands && loops.run_values > kRunBytes ? min_of(columns, kNibbleChunkColumns) : columns;
}

/// One tile must take all the tokens, and a segment must be a block of the weight.
bool suits_coded_tiles(const Division& division, const ProductKernels& loops, int segment_columns) {
  const Matmul& product = division.product;
  const ScaleTable& scales = product.w.block_scale;
  return !division.expands && product.m <= min_of(division.block_tokens, loops.coded.max_tokens) &&
         scales.present() && scales.entries.bytes() == 1 && scales.block_columns == segment_columns;
}

}  // namespace

int segment_columns(const Matmul& product, int columns) {
  return columns_under_one_scale(product.w, columns_under_one_scale(product.x, columns));
}

Plan::Plan(const Division& division, const ProductKernels& loops)
    : Division(division),
      loops(loops),
      folds_scales(expands && !product.x.is_quantized() && !product.x.block_scale.present() &&
                   formats()[product.w.format].has_fixed_block),
      chunk_columns(choose_chunk_columns(expands, loops)),
      segment_columns(
          cpu::segment_columns(product, min_of(chunk_columns, loops.max_segment_columns))),
      table_shift(expands
                      ? 0
                      : std::countr_zero<unsigned>(
                            columns_under_one_scale(product.w, chunk_columns) / segment_columns)),
      reads_scale_codes(suits_coded_tiles(division, loops, segment_columns)),
      tiles(expands             ? loops.expanded
            : reads_scale_codes ? loops.coded
                                : loops.direct) {}

Activations::Activations(const Plan& plan, Arena& arena)
    : steps(arena.take<uint8_t>(ceil_div(plan.product.k, plan.chunk_columns) * plan.product.m *
                                kChunkRowBytes)),
      segments(arena.take<TokenSegment>(ceil_div(plan.product.k, plan.segment_columns) *
                                        plan.product.m)) {}

TaskScratch::TaskScratch(const Plan& plan, Arena& arena)
    : sums(arena.take<float>(plan.sum_count())) {
  const Matmul& product = plan.product;
  const int table = plan.chunk_columns / plan.segment_columns * kGroupChannels;
  if (plan.expands) expanded = arena.take<uint8_t>(kGroupPanels * kExpandedPanelBytes);
  if (product.w.order.is_row_major()) {
    const int64_t columns = min_of<int64_t>(product.k, Plan::kStagedColumns);
    staged =
        arena.take<uint8_t>(kGroupPanels * kPackedOrder.panel_stride(product.w.row_bytes(columns)));
  }
  const bool converts_sums = plan.loops.start_segments != nullptr && !product.has_integer_sums();
  if (plan.reads_scale_codes) {
    scale_codes = arena.take<uint8_t>(table);
  } else if (product.has_block_scales() || converts_sums) {
    scales = arena.take<float>(table);
  }
  if (tiles_take_zero_points(product)) zero_points = arena.take<float>(table);
}

}  // namespace tightbit::cpu
