// A product with a weight whose scales are in tables, and where its pieces lie in scratch memory.
#pragma once

#include "cpu/matmul/division.h"

namespace tightbit::cpu {

/// Whether the tiles see the weight's zero points. An exact sum is corrected when it is finished.
inline bool tiles_take_zero_points(const Matmul& product) {
  return product.w.zero_point.present() && !product.has_integer_sums();
}

/// The most columns, up to `columns` and dividing it, within which no block scale changes.
int segment_columns(const Matmul& product, int columns);

struct Activations;
struct TaskScratch;

struct Plan : Division {
  using Shared = Activations;
  using Own = TaskScratch;

  Plan(const Division& division, const ProductKernels& loops);

  const ProductKernels& loops;
  /// Whether block scales go into expanded weights, which is done only where it is exact.
  bool folds_scales;
  int chunk_columns;
  int segment_columns;
  /// See WeightChunk.
  int table_shift;
  /// Whether the tiles are `loops.coded`.
  bool reads_scale_codes;
  const TileKernels& tiles;
};

/// The activations as tiles read them. All tasks share them.
struct Activations {
  Activations(const Plan& plan, Arena& arena);

  /// [chunk][token][kChunkRowBytes]: the tiles of one chunk read consecutive memory.
  uint8_t* steps;
  /// [segment][token]
  TokenSegment* segments;
};

/// One task's own memory. What a product does not need is null.
struct TaskScratch {
  TaskScratch(const Plan& plan, Arena& arena);

  /// [token of the block][kGroupChannels]
  float* sums;
  uint8_t* expanded = nullptr;
  uint8_t* staged = nullptr;
  /// [segment of the chunk][kGroupChannels]
  float* scales = nullptr;
  float* zero_points = nullptr;
  /// The same, for scales that are not grouped already.
  uint8_t* scale_codes = nullptr;
};

void prepare_activations(const Plan& plan, const Activations& out, const Executor& executor);

/// Computes and writes the outputs of item `first`, and then of each that it takes.
void multiply_items(const Plan& plan, const Activations& x, const TaskScratch& scratch,
                    int64_t first, UntakenItems& untaken);

}  // namespace tightbit::cpu
