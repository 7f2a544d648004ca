#include "cpu/matmul/block_plan.h"

#include <algorithm>

namespace tightbit::cpu {
namespace {

int slabs_under_one_scale(const Operand& x) {
  return columns_under_one_scale(x, kBlockChunkColumns) / kSlabColumns;
}

/// Turns the code values of `count` columns, from `first` on, into what they stand for.
void fold(const Operand& x, const Position& first, int count, float* values) {
  const int64_t block = x.block_scale.block_columns;
  for (int i = 0; i < count;) {
    const Position at{0, first.row, first.column + i};
    const auto zero_point = static_cast<float>(x.zero_point.at(at, 0));
    const float scale = x.block_scale.at(at, 1.0F);
    const int end = i + static_cast<int>(min_of<int64_t>(count - i, block - at.column % block));
    for (; i < end; ++i) values[i] = (values[i] - zero_point) * scale;
  }
}

void prepare_chunk(const BlockPlan& plan, const Position& first, uint8_t* chunk) {
  const Operand& x = plan.product.x;
  const bool folds = plan.loops.folds;
  const int slabs = plan.slabs_at(first.column);
  float* const scales = reinterpret_cast<TokenTerms*>(chunk)->scales;
  for (int slab = 0; slab < slabs; slab += plan.segment_slabs) {
    const Position at{0, first.row, first.column + slab * kSlabColumns};
    std::fill_n(scales + slab, plan.segment_slabs, folds ? 1.0F : x.block_scale.at(at, 1.0F));
  }
  plan.loops.prepare(x.data + first.row * x.stride + first.column * size_of(x.dtype), x.dtype,
                     slabs, chunk);
  if (folds && (x.block_scale.present() || x.zero_point.present()))
    fold(x, first, slabs * kSlabColumns, reinterpret_cast<float*>(chunk + sizeof(TokenTerms)));
}

}  // namespace

bool scales_whole_slabs(const Operand& x) { return slabs_under_one_scale(x) > 0; }

BlockPlan::BlockPlan(const Division& division, const BlockKernels& loops)
    : Division(division),
      loops(loops),
      chunk_row_bytes(static_cast<int>(product.w.row_bytes(kBlockChunkColumns))),
      segment_slabs(loops.folds ? kChunkSlabs : slabs_under_one_scale(product.x)) {}

BlockPlan::Shared::Shared(const BlockPlan& plan, Arena& arena)
    : chunks(arena.take<uint8_t>(ceil_div(plan.product.k, kBlockChunkColumns) * plan.product.m *
                                 plan.loops.token_bytes)) {}

BlockPlan::Own::Own(const BlockPlan& plan, Arena& arena)
    : sums(arena.take<float>(plan.sum_count())), scales(arena.take<ChunkScales>(1)) {
  if (plan.expands) expanded = arena.take<uint8_t>(kGroupPanels * plan.loops.expanded_panel_bytes);
  if (plan.product.w.order.is_row_major())
    staged = arena.take<uint8_t>(kGroupPanels * plan.staged_stride());
}

void prepare_activations(const BlockPlan& plan, const BlockPlan::Shared& out,
                         const Executor& executor) {
  const Matmul& product = plan.product;
  parallel_for(executor, product.m, product.k, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t chunk = 0; chunk * kBlockChunkColumns < product.k; ++chunk) {
        prepare_chunk(plan, {0, token, chunk * kBlockChunkColumns},
                      out.chunks + (chunk * product.m + token) * plan.loops.token_bytes);
      }
    }
  });
}

}  // namespace tightbit::cpu
