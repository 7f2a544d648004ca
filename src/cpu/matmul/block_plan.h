// A product with GGUF's blocks, and where its pieces lie in scratch memory.
#pragma once

#include "cpu/block_kernels.h"
#include "cpu/matmul/division.h"

namespace tightbit::cpu {

struct BlockPlan : Division {
  /// The activations as tiles read them.
  struct Shared {
    Shared(const BlockPlan& plan, Arena& arena);

    /// [chunk][token][BlockKernels::token_bytes]
    uint8_t* chunks;
  };

  /// What a product does not need is null.
  struct Own {
    Own(const BlockPlan& plan, Arena& arena);

    /// [token of the block][kGroupChannels]
    float* sums;
    ChunkScales* scales;
    uint8_t* expanded = nullptr;
    uint8_t* staged = nullptr;
  };

  BlockPlan(const Division& division, const BlockKernels& loops);

  /// Of a whole number of blocks in one row of the weight.
  [[nodiscard]] int64_t bytes_in(int64_t columns) const {
    return columns / kSlabColumns * chunk_row_bytes / kChunkSlabs;
  }
  [[nodiscard]] int slabs_at(int64_t column) const {
    return static_cast<int>(min_of<int64_t>(kBlockChunkColumns, product.k - column) / kSlabColumns);
  }
  [[nodiscard]] int64_t staged_stride() const {
    return bytes_in(min_of<int64_t>(product.k, kStagedColumns)) * kPanelChannels;
  }

  const BlockKernels& loops;
  int chunk_row_bytes;
  int segment_slabs;
};

/// Whether the activations' scales can multiply the sums of whole slabs.
bool scales_whole_slabs(const Operand& x);

void prepare_activations(const BlockPlan& plan, const BlockPlan::Shared& out,
                         const Executor& executor);

/// Computes and writes the outputs of item `first`, and then of each that it takes.
void multiply_items(const BlockPlan& plan, const BlockPlan::Shared& x,
                    const BlockPlan::Own& scratch, int64_t first, UntakenItems& untaken);

}  // namespace tightbit::cpu
