#include "cpu/matmul/gguf_plan.h"

#include <algorithm>

#include "cpu/pack/gguf_panels.h"

namespace tightbit::cpu {
namespace {

static_assert(kLimbColumns == kGgufChunkColumns);

int sub_blocks_under_one_scale(const Operand& x) {
  return columns_under_one_scale(x, kGgufChunkColumns) / kSubBlockColumns;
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

}  // namespace

bool scales_whole_sub_blocks(const Operand& x) { return sub_blocks_under_one_scale(x) > 0; }

GgufPlan::GgufPlan(const Partition& partition, const GgufKernels& loops)
    : Partition(partition, kGgufChunkColumns, loops.expanded_panel_bytes),
      loops(loops),
      microkernels(expands ? loops.expanded : loops.direct),
      segment_sub_blocks(loops.folds ? kChunkSubBlocks : sub_blocks_under_one_scale(product.x)) {}

void GgufPlan::prepare_chunk(const Activations& out, int64_t token, int64_t chunk) const {
  const Operand& x = product.x;
  const int64_t first = chunk * kGgufChunkColumns;
  const int sub_blocks = columns_in(chunk) / kSubBlockColumns;
  uint8_t* const to = out.chunks + (chunk * product.m + token) * loops.token_bytes;
  float* const scales = reinterpret_cast<TokenHeader*>(to)->scales;
  for (int i = 0; i < sub_blocks; i += segment_sub_blocks) {
    const Position at{0, token, first + i * kSubBlockColumns};
    std::fill_n(scales + i, segment_sub_blocks, loops.folds ? 1.0F : x.block_scale.at(at, 1.0F));
  }
  loops.prepare(x.data + token * x.stride + first * size_of(x.dtype), x.dtype, sub_blocks, to);
  if (loops.folds && (x.block_scale.present() || x.zero_point.present())) {
    fold(x, {0, token, first}, columns_in(chunk),
         reinterpret_cast<float*>(to + sizeof(TokenHeader)));
  }
}

void GgufPlan::pack_panel(const uint8_t* rows, int count, int64_t bytes, uint8_t* panel) const {
  pack_gguf_panel(product.w.format, {rows, product.w.stride, 1, count, bytes}, panel);
}

}  // namespace tightbit::cpu
