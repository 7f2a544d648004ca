// A summing warp's view of its thread block: stages come in from the ring, and outputs leave
// through slabs.
#pragma once

#include "cuda/hopper/prefill_memory.cuh"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda::prefill {

/// It lasts from tile to tile.
template <class Shape>
struct Summer {
  static constexpr int kSums = Shape::kColumns / 2;
  static constexpr int kSlabSums = kSlabColumns / 2;
  /// The sums that are finished together. Their loads of terms overlap, and the slabs of one batch
  /// drain while the next is worked out.
  static constexpr int kBatchSums = kSums % (2 * kSlabSums) == 0 ? 2 * kSlabSums : kSlabSums;
  using Batch = float[kBatchSums];

  const Params& params;
  Memory<Shape>& memory;
  /// Among the summing warps.
  int warp;
  /// The first `empty` barrier of the block that this lane tells, or zero.
  SharedAddress released;
  RingCursor ring;
  RingCursor terms;
  RingCursor scale_round;
  /// The warpgroups take the slabs in turn.
  RingCursor slab{.stage = warp / kGroupWarps};

  /// Waits for the next stage, and returns its index.
  TB_DEVICE int acquire() {
    const int stage = ring.stage;
    memory.full[stage].wait(ring.full_parity());
    ring.advance(Memory<Shape>::kStages);
    return stage;
  }

  /// Tells the loaders of each block in the cluster, as both write to this stage.
  TB_DEVICE void release(int stage) const {
    if (released != 0) ptx::Barrier::arrive_at(released + stage * sizeof(ptx::Barrier));
  }

  [[nodiscard]] TB_DEVICE SharedAddress rows(int stage) const {
    return ptx::shared_address(memory.ring[stage]);
  }
  [[nodiscard]] TB_DEVICE StageTile tile_at(uint32_t stage, uint32_t offset) const {
    return {rows(0), stage, Memory<Shape>::kStageBytes, offset};
  }
  [[nodiscard]] TB_DEVICE StageTile columns(int stage, int first_column) const {
    return tile_at(stage, Memory<Shape>::kRowsBytes + first_column * kRowBytes);
  }

  /// The token and the channel of sums[i], within the tile.
  [[nodiscard]] TB_DEVICE int2 place(int i) const {
    return oriented<Shape>(warp * kWarpRows + sum_row(i), sum_column(i));
  }

  /// Turns a tile's sums into outputs.
  TB_DEVICE void write(const Tile& tile, const float (&sums)[kSums]) {
    write_batches(tile, [&](int first, Batch& values) {
#pragma unroll
      for (int i = 0; i < kBatchSums; ++i) values[i] = sums[first + i];
    });
  }

  /// The same, where `sums_of(first, values)` gives a batch of the lane's sums.
  template <class SumsOf>
  TB_DEVICE void write_batches(const Tile& tile, const SumsOf& sums_of) {
    memory.terms_full.wait(terms.full_parity());
    terms.advance(1);
#pragma unroll
    for (int first = 0; first < kSums; first += kBatchSums) {
      Batch values;
      sums_of(first, values);
      apply_terms(values, first);
      if (first + kBatchSums == kSums) memory.terms_empty.arrive();
      if (__builtin_expect(params.has_out_map, 1)) {
        store_in_slabs(values);
      } else {
        store_directly(values, 2 * first, tile);
      }
    }
  }

 private:
  /// For each 16 columns, four 8 x 8 matrices of 16-bit outputs.
  using Words = uint32_t[kBatchSums / 8][4];

  /// The steps of `finish_sum`. The tensor cores are idle meanwhile, so those that would change
  /// nothing are left out.
  TB_DEVICE void apply_terms(Batch& values, int first) const {
    const auto& of_tile = memory.terms;
    if (params.has_token_factors) {
#pragma unroll
      for (int i = 0; i < kBatchSums; ++i) values[i] *= of_tile.token_factor[place(first + i).x];
    }
    if (params.has_channel_factors) {
#pragma unroll
      for (int i = 0; i < kBatchSums; ++i) values[i] *= of_tile.channel_factor[place(first + i).y];
    }
    if (params.product.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kBatchSums; ++i) values[i] += of_tile.bias[place(first + i).y];
    }
  }

  template <class Half>
  TB_DEVICE static void narrow(const Batch& values, Words& words) {
#pragma unroll
    for (int i = 0; i < kBatchSums / 2; ++i)
      words[i / 4][i % 4] = ptx::narrow_pair<Half>(values[2 * i], values[2 * i + 1]);
  }

  /// Where this lane's row of the matrices of 16 columns goes in a slab. Channels that are rows are
  /// transposed on the way.
  [[nodiscard]] TB_DEVICE uint32_t place_in_slab(int lane, int sixteen) const {
    const int row = warp % kGroupWarps * kWarpRows;
    if constexpr (Shape::kTokensAreRows) return swizzled(row + lane % 16, 2 * sixteen + lane / 16);
    return swizzled(16 * sixteen + lane / 16 * 8 + lane % 8, row / 8 + lane / 8 % 2);
  }

  TB_DEVICE void store_in_slabs(const Batch& values) {
    constexpr int kSixteens = kSlabColumns / 16;
    Words words;
    if (params.product.out.dtype == DType::bfloat16) {
      narrow<BFloat16>(values, words);
    } else {
      narrow<Float16>(values, words);
    }
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int first = 0; first < kBatchSums / 8; first += kSixteens) {
      const SharedAddress to = ptx::shared_address(memory.slabs[slab.stage]);
      memory.slab_empty[slab.stage].wait(slab.empty_parity());
#pragma unroll
      for (int i = 0; i < kSixteens; ++i)
        ptx::store_matrices<!Shape::kTokensAreRows>(to + place_in_slab(lane, i), words[first + i]);
      __syncwarp();
      if (lane == 0) memory.slab_full[slab.stage].arrive();
      slab.advance(Memory<Shape>::kSlabs, kSummingGroups);
    }
  }

  /// For outputs that the copy engine cannot write. A piece of the slabs' memory turns the warp's
  /// into [token][channel], so that its stores are contiguous.
  TB_DEVICE void store_directly(const Batch& values, int first_column, const Tile& tile) const {
    constexpr int kPieceColumns = 32;
    constexpr int kPiece = kWarpRows * kPieceColumns;
    constexpr int kPitch = Shape::kTokensAreRows ? kPieceColumns : kWarpRows;
    static_assert(kSummingWarps * kPiece * sizeof(float) <= sizeof(memory.slabs));
    float* piece = reinterpret_cast<float*>(memory.slabs) + warp * kPiece;
    const int lane = ptx::fresh_lane_index();
    const auto spread = [](uint32_t index) { return index ^ (index / kWarpSize % 4 * 8); };
#pragma unroll 1
    for (int first = 0; first < kBatchSums; first += kPieceColumns / 2) {
      // Indexing by `first` would take the values out of registers.
#pragma unroll
      for (int i = 0; i < kBatchSums; ++i) {
        const int within = i % (kPieceColumns / 2);
        const int2 at = oriented<Shape>(sum_row(within, lane), sum_column(within, lane));
        if (i - within == first) piece[spread(at.x * kPitch + at.y)] = values[i];
      }
      __syncwarp();
      const int2 corner = oriented<Shape>(warp * kWarpRows, first_column + 2 * first);
#pragma unroll 2
      for (uint32_t index = lane; index < kPiece; index += kWarpSize) {
        store_output(params.product, tile.first_token + corner.x + index / kPitch,
                     tile.first_channel + corner.y + index % kPitch, piece[spread(index)]);
      }
      __syncwarp();
    }
  }
};

}  // namespace tightbit::cuda::prefill
