// What the warps of the grouped kernel share: its parameters, and its shared memory.
#pragma once

#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/common/factor_table.h"
#include "cuda/matmul/common/group_tiles.cuh"
#include "cuda/matmul/sm90/grouped/config.h"
#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::grouped {

inline constexpr int kConsumerWarps = kBlockChannels / kWarpRows;
inline constexpr int kGatherThreads = 2 * kWarpSize;
/// The tiles that the scheduler may be ahead of the consumers, counting theirs.
inline constexpr int kSlots = 3;

struct Params {
  OperandLoader w;
  Matmul product;
  FactorTable w_factors;
  FactorTable x_factors;
  StageLayout stages;
  /// The most in a tile.
  int tokens;
  FastDivisor slots_of_token;
  int channel_tiles;
  /// From one tile's first channel to the next's, and from its first block to its second.
  int tile_step;
  int block_step;
  int k_tiles;
  /// The K tile at whose load the CTA claims its next tile.
  int claiming_k_tile;
  /// Unless it is zero, groups with more rows go first, so that the last tiles are short ones.
  int usual_rows;
  /// Whether fp32 block scales multiply each K tile's accumulators.
  bool scaled;
  /// Whether one store takes four 16-bit outputs.
  bool stores_quads;

  /// The row of x that a row of the groups stands for.
  [[nodiscard]] TB_DEVICE int token_of(int row) const {
    const int32_t* pairs = product.groups.gathered.pair_of_row;
    return pairs == nullptr ? row : static_cast<int>(slots_of_token.divide(pairs[row]));
  }
};

/// Some rows of one group, by two blocks of its expert's channels.
struct alignas(16) Work {
  int group;
  int first_row;
  /// Zero after the CTA's last tile. `first_row` is then the end of the last group.
  int rows;
  int first_channel;
  /// Whether other tiles read the same part of the weight.
  bool has_neighbours;
};

/// What the scheduler leaves for one tile.
struct Slot {
  Work work;
  /// A consumer's own load would wait behind all the weight that is in flight.
  float normalizers[kBlocks * kBlockChannels];
  EpilogueOperands<4, kBlockChannels> of_blocks[kBlocks];
  float token_factors[kMaxTokens];
  ptx::Mbarrier work_full;
  ptx::Mbarrier normalizers_full;
  ptx::Mbarrier operands_full;
  /// The weight warp has only a few of the tile's stages left to fill.
  ptx::Mbarrier nearly_loaded;
  ptx::Mbarrier empty;
};

template <Scheme S, bool IsNarrow>
struct SharedStorage {
  static constexpr Scheme kScheme = S;
  static constexpr int kPipelineBytes = pipeline_bytes(IsNarrow);
  /// Narrow tiles all take about as long.
  static constexpr bool kClaimsTiles = !IsNarrow;
  static constexpr int kTokens = IsNarrow ? kNarrowTokens : kMaxTokens;

  uint8_t stages[kPipelineBytes];
  /// The block scales of x, [stage][token]. The widest tiles have the most.
  float x_scales[kPipelineBytes / (kTokens * kTileK + kBlocks * kBlockChannels * kTileK / 2) *
                 kTokens];
  Slot slots[kSlots];
  TablesOf<S> tables;
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
};

/// Calls `body(slot, parity)` for each of the CTA's tiles, and returns what ends them. Every
/// thread but the scheduler's does this.
template <class Body>
TB_DEVICE Work for_each_work(Slot (&slots)[kSlots], const Body& body) {
#pragma unroll 1
  for (PipelineState state;; state.advance(kSlots)) {
    Slot& slot = slots[state.stage];
    slot.work_full.wait(state.full_parity());
    if (warp_uniform(slot.work.rows) == 0) return slot.work;
    body(slot, state.full_parity());
    slot.empty.arrive();
  }
}

}  // namespace tightbit::cuda::grouped
