// How a product is divided, and where its pieces lie in scratch memory.
#pragma once

#include <atomic>

#include "backend/backend.h"
#include "cpu/kernels.h"

namespace tightbit::cpu {

/// Whether the tiles see the weight's zero points. An exact sum is corrected when it is finished.
inline bool tiles_take_zero_points(const Matmul& product) {
  return product.w.zero_point.present() && !product.has_integer_sums();
}

/// The most columns, up to `columns` and dividing it, within which no block scale changes.
int segment_columns(const Matmul& product, int columns);

/// A work item is one block of tokens by one group of channels, over the whole of K. One task
/// does all of an item, so no sum depends on the number of threads.
struct Plan {
  /// A row-major weight is packed this many columns at a time.
  static constexpr int kStagedColumns = 2048;

  Plan(const Matmul& product, const Kernels& kernels, const ProductKernels& loops, bool expands,
       int block_tokens, int threads);

  const Matmul& product;
  const Kernels& kernels;
  const ProductKernels& loops;
  /// Whether each chunk of weights is decoded once, into scratch, or by each tile that reads it.
  bool expands;
  /// Whether block scales then go into the weights, which is done only where it is exact.
  bool folds_scales;
  int block_tokens;
  int chunk_columns;
  int segment_columns;
  int64_t groups;
  int64_t items;
  int tasks;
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
};

void prepare_activations(const Plan& plan, const Activations& out, const Executor& executor);

/// Computes and writes the outputs of item `first`, and then of each that it takes from `untaken`.
/// So a thread that wakes late or has a slower core does fewer.
void multiply_items(const Plan& plan, const Activations& x, const TaskScratch& scratch,
                    int64_t first, std::atomic<int64_t>& untaken);

int64_t scratch_bytes_of(const Plan& plan);
void run(const Plan& plan, std::byte* scratch, const Executor& executor);

}  // namespace tightbit::cpu
