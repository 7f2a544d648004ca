// Lays the activations out for the tiles, once for the whole product.
#include "base/parallel.h"
#include "cpu/matmul/plan.h"

namespace tightbit::cpu {
namespace {

void prepare_chunk(const Plan& plan, const Activations& out, int64_t token, int64_t chunk) {
  const Matmul& product = plan.product;
  const Operand& x = product.x;
  const int64_t first = chunk * plan.chunk_columns;
  const int columns = static_cast<int>(min_of<int64_t>(plan.chunk_columns, product.k - first));
  const uint8_t* values = x.data + token * x.stride + first * size_of(x.dtype);
  uint8_t* steps = out.steps + (chunk * product.m + token) * kChunkRowBytes;
  const ProductKernels& loops = plan.loops;
  loops.prepare(values, x.dtype, columns, steps);

  TokenSegment* const segments = out.segments + first / plan.segment_columns * product.m + token;
  TokenSegment* segment = segments;
  int64_t block = -1;
  float scale = 0.0F;
  for (int column = 0; column < columns; column += plan.segment_columns, segment += product.m) {
    const Position at{0, token, first + column};
    if (const int64_t now = x.block_scale.block_column(at.column); now != block) {
      block = now;
      scale = x.block_scale.at(at, 1.0F) * loops.unit;
    }
    segment->scale = scale;
    if (x.zero_point.present() && !product.has_integer_sums()) {
      const auto zero_point = static_cast<float>(x.zero_point.at(at, 0));
      float* floats = reinterpret_cast<float*>(steps) + column;
      for (int i = 0; i < min_of(plan.segment_columns, columns - column); ++i)
        floats[i] -= zero_point;
    }
  }
  if (loops.start_segments != nullptr) {
    loops.start_segments(steps, round_up(columns, loops.run_values) / loops.step_values,
                         plan.segment_columns / loops.step_values, segments, product.m);
  }
}

}  // namespace

void prepare_activations(const Plan& plan, const Activations& out, const Executor& executor) {
  const int64_t chunks = ceil_div(plan.product.k, plan.chunk_columns);
  parallel_for(executor, plan.product.m, plan.product.k, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) prepare_chunk(plan, out, token, chunk);
    }
  });
}

}  // namespace tightbit::cpu
