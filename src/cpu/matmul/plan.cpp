#include "cpu/matmul/plan.h"

#include <numeric>

namespace tightbit::cpu {
namespace {

/// Nibbles that are decoded in registers take shorter chunks: the first-level cache must hold one,
/// its scales as floats, and the next one.
int choose_chunk_columns(bool expands, const ProductKernels& loops) {
  constexpr int kNibbleColumns = 256;
  const int columns = kChunkSteps * loops.step_values;
  return !expands && loops.run_values > kRunBytes ? min_of(columns, kNibbleColumns) : columns;
}

}  // namespace

int segment_columns(const Matmul& product, int columns) {
  for (const Operand* operand : {&product.x, &product.w}) {
    if (!operand->block_scale.present()) continue;
    columns = static_cast<int>(std::gcd(columns, operand->block_scale.block_columns));
  }
  return columns;
}

Plan::Plan(const Division& division, const ProductKernels& loops)
    : Division(division),
      loops(loops),
      folds_scales(expands && !product.x.is_quantized() && !product.x.block_scale.present() &&
                   formats()[product.w.format].has_fixed_block),
      chunk_columns(choose_chunk_columns(expands, loops)),
      segment_columns(
          cpu::segment_columns(product, min_of(chunk_columns, loops.max_segment_columns))) {}

Activations::Activations(const Plan& plan, Arena& arena)
    : steps(arena.take<uint8_t>(ceil_div(plan.product.k, plan.chunk_columns) * plan.product.m *
                                kChunkRowBytes)),
      segments(arena.take<TokenSegment>(ceil_div(plan.product.k, plan.segment_columns) *
                                        plan.product.m)) {}

TaskScratch::TaskScratch(const Plan& plan, Arena& arena)
    : sums(arena.take<float>(plan.block_tokens * kGroupChannels)) {
  const Matmul& product = plan.product;
  const int table = plan.chunk_columns / plan.segment_columns * kGroupChannels;
  if (plan.expands) expanded = arena.take<uint8_t>(kGroupPanels * kExpandedPanelBytes);
  if (product.w.order.is_row_major()) {
    const int64_t columns = min_of<int64_t>(product.k, Plan::kStagedColumns);
    staged =
        arena.take<uint8_t>(kGroupPanels * kPackedOrder.panel_stride(product.w.row_bytes(columns)));
  }
  const bool converts_sums = plan.loops.start_segments != nullptr && !product.has_integer_sums();
  if (product.has_block_scales() || converts_sums) scales = arena.take<float>(table);
  if (tiles_take_zero_points(product)) zero_points = arena.take<float>(table);
}

}  // namespace tightbit::cpu
