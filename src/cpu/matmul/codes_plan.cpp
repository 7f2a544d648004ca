#include "cpu/matmul/codes_plan.h"

#include <bit>

namespace tightbit::cpu {
namespace {

static_assert(kLimbColumns == kNibbleChunkColumns);

int choose_chunk_columns(bool expands, const ProductKernels& loops) {
  const int columns = kChunkSteps * loops.step_values;
  return !expands && loops.run_values > kRunBytes ? min_of(columns, kNibbleChunkColumns) : columns;
}

/// One micro-tile must take all the tokens, and a segment must be a block of the weight.
bool suits_fp4_microkernel(const Partition& partition, const ProductKernels& loops,
                           int segment_columns) {
  const Matmul& product = partition.product;
  const ScaleTable& scales = product.w.block_scale;
  return !partition.expands && product.m <= min_of(partition.work_tokens, loops.fp4.max_tokens) &&
         scales.present() && scales.entries.bytes() == 1 && scales.block_columns == segment_columns;
}

}  // namespace

int segment_columns(const Matmul& product, int columns) {
  return columns_under_one_scale(product.w, columns_under_one_scale(product.x, columns));
}

CodesPlan::CodesPlan(const Partition& partition, const ProductKernels& loops)
    : Partition(partition, choose_chunk_columns(partition.expands, loops), kExpandedPanelBytes),
      loops(loops),
      folds_scales(expands && !product.x.is_quantized() && !product.x.block_scale.present() &&
                   formats()[product.w.format].has_fixed_block),
      segment_columns(
          cpu::segment_columns(product, min_of(chunk_columns, loops.max_segment_columns))),
      reads_scale_codes(suits_fp4_microkernel(partition, loops, segment_columns)),
      microkernels(expands             ? loops.expanded
                   : reads_scale_codes ? loops.fp4
                                       : loops.direct),
      chunk_runs(chunk_columns / loops.run_values),
      chunk_segments(chunk_columns / segment_columns),
      segment_runs(segment_columns / loops.run_values),
      alike_segments(columns_under_one_scale(product.x, chunk_columns) / segment_columns),
      table_shift(expands
                      ? 0
                      : std::countr_zero<unsigned>(
                            columns_under_one_scale(product.w, chunk_columns) / segment_columns)) {}

CodesPlan::Activations::Activations(const CodesPlan& plan, Arena& arena)
    : steps(arena.take<uint8_t>(plan.chunks * plan.product.m * kChunkRowBytes)),
      segments(arena.take<TokenSegment>(ceil_div(plan.product.k, plan.segment_columns) *
                                        plan.product.m)) {}

CodesPlan::Tables::Tables(const CodesPlan& plan, Arena& arena) {
  const Matmul& product = plan.product;
  const int entries = plan.chunk_segments * kGroupChannels;
  const bool converts = plan.loops.quantum != 1.0F ||
                        (plan.loops.start_segments != nullptr && !product.has_integer_sums());
  if (plan.reads_scale_codes) {
    scale_codes = arena.take<uint8_t>(entries);
  } else if (product.has_block_scales() || converts) {
    scales = arena.take<float>(entries);
  }
  if (microkernels_take_zero_points(product)) zero_points = arena.take<float>(entries);
}

void CodesPlan::prepare_chunk(const Activations& out, int64_t token, int64_t chunk) const {
  const Operand& x = product.x;
  const int64_t first = chunk * chunk_columns;
  const int columns = columns_in(chunk);
  uint8_t* steps = out.steps + (chunk * product.m + token) * kChunkRowBytes;
  loops.prepare(x.data + token * x.stride + first * size_of(x.dtype), x.dtype, columns, steps);

  TokenSegment* const segments = out.segments + chunk * chunk_segments * product.m + token;
  TokenSegment* segment = segments;
  int64_t block = -1;
  float scale = 0.0F;
  for (int column = 0; column < columns; column += segment_columns, segment += product.m) {
    const Position at{0, token, first + column};
    if (const int64_t now = x.block_scale.block_column(at.column); now != block) {
      block = now;
      scale = x.block_scale.at(at, 1.0F) * loops.quantum;
    }
    segment->scale = scale;
    if (x.zero_point.present() && !product.has_integer_sums()) {
      const auto zero_point = static_cast<float>(x.zero_point.at(at, 0));
      float* floats = reinterpret_cast<float*>(steps) + column;
      for (int i = 0; i < min_of(segment_columns, columns - column); ++i) floats[i] -= zero_point;
    }
  }
  if (loops.start_segments != nullptr) {
    loops.start_segments(steps, round_up(columns, loops.run_values) / loops.step_values,
                         segment_columns / loops.step_values, segments, product.m);
  }
}

}  // namespace tightbit::cpu
