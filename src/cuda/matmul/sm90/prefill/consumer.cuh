// A consumer warp of the prefill kernel: its end of the pipeline, and its epilogue.
#pragma once

#include "cuda/matmul/sm90/prefill/shared_storage.cuh"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda::prefill {

/// It lasts from tile to tile.
template <class Shape>
struct Consumer {
  static constexpr int kAccumulators = Shape::kColumns / 2;
  static constexpr int kSubtileAccumulators = kSubtileColumns / 2;
  /// The accumulators that are finished together. Their loads of scales overlap, and the subtiles
  /// of one batch drain while the next is worked out.
  static constexpr int kBatchAccumulators = kAccumulators % (2 * kSubtileAccumulators) == 0
                                                ? 2 * kSubtileAccumulators
                                                : kSubtileAccumulators;
  using Batch = float[kBatchAccumulators];

  const Params& params;
  SharedStorage<Shape>& shared;
  /// Among the consumer warps.
  int warp;
  /// The first `empty` barrier of the CTA that this lane arrives on, or zero.
  SharedAddress released;
  PipelineState state;
  PipelineState operands;
  PipelineState scale_state;
  /// The warpgroups alternate through the subtiles.
  PipelineState subtile{.stage = warp / kWarpgroupWarps};

  /// Waits for the next stage, and returns its index.
  TB_DEVICE int acquire() {
    const int stage = state.stage;
    shared.full[stage].wait(state.full_parity());
    state.advance(stages_of<Shape>(params).count);
    return stage;
  }

  /// Tells the producers of each CTA in the cluster, as both write to this stage.
  TB_DEVICE void release(int stage) const {
    if (released != 0) ptx::Mbarrier::arrive_at(released + stage * sizeof(ptx::Mbarrier));
  }

  [[nodiscard]] TB_DEVICE SharedAddress rows(int stage) const {
    return ptx::shared_address(shared.stages) + stage * stages_of<Shape>(params).bytes;
  }
  [[nodiscard]] TB_DEVICE StageTile tile_at(uint32_t stage, uint32_t offset) const {
    return {rows(0), stage, static_cast<uint32_t>(stages_of<Shape>(params).bytes), offset};
  }
  [[nodiscard]] TB_DEVICE StageTile columns(int stage, int first_column) const {
    return tile_at(stage, stages_of<Shape>(params).rows_bytes + first_column * kRowBytes);
  }

  /// The columns of a tile.
  [[nodiscard]] TB_DEVICE int width() const { return stages_of<Shape>(params).columns; }

  /// The token and the channel of acc[i], within the tile.
  [[nodiscard]] TB_DEVICE int2 place(int i) const {
    return oriented<Shape>(warp * kWarpRows + accumulator_row(i), accumulator_column(i));
  }

  /// Whether `acc` is, or now becomes, the sum over all of K. If not, another CTA writes the tile.
  template <class Acc>
  TB_DEVICE bool complete(const WorkTile& work, Acc (&acc)[kAccumulators]) {
    if constexpr (Shape::kHasStreamK) {
      if (__builtin_expect(!params.scheduler.is_whole(work), 0) &&
          !shared.handoff(work).combine(params.stream_k, params.cluster, width(), acc)) {
        shared.operands_full.wait(operands.full_parity());
        operands.advance(1);
        shared.operands_empty.arrive();
        return false;
      }
    }
    return true;
  }

  /// Turns a tile's accumulators into outputs.
  TB_DEVICE void write(const Tile& tile, const float (&acc)[kAccumulators]) {
    write_batches(tile, [&](int first, Batch& values) {
#pragma unroll
      for (int i = 0; i < kBatchAccumulators; ++i) values[i] = acc[first + i];
    });
  }

  /// The same, where `batch_of(first, values)` gives a batch of the lane's accumulators.
  template <class BatchOf>
  TB_DEVICE void write_batches(const Tile& tile, const BatchOf& batch_of) {
    shared.operands_full.wait(operands.full_parity());
    operands.advance(1);
#pragma unroll
    for (int first = 0; first < kAccumulators; first += kBatchAccumulators) {
      if (first > 0 && 2 * first >= width()) break;
      Batch values;
      batch_of(first, values);
      apply_scales_and_bias(values, first);
      if (2 * (first + kBatchAccumulators) >= width()) shared.operands_empty.arrive();
      if (__builtin_expect(params.has_out_map, 1)) {
        store_in_subtiles(values, 2 * first);
      } else {
        store_directly(values, 2 * first, tile);
      }
    }
  }

 private:
  /// For each 16 columns, four 8 x 8 matrices of 16-bit outputs.
  using Words = uint32_t[kBatchAccumulators / 8][4];

  /// The steps of `apply_epilogue`. The tensor cores are idle meanwhile, so those that would change
  /// nothing are left out.
  TB_DEVICE void apply_scales_and_bias(Batch& values, int first) const {
    const auto& of_tile = shared.operands;
    if (params.has_token_factors) {
#pragma unroll
      for (int i = 0; i < kBatchAccumulators; ++i)
        values[i] *= of_tile.token_factor[place(first + i).x];
    }
    if (params.has_channel_factors) {
#pragma unroll
      for (int i = 0; i < kBatchAccumulators; ++i)
        values[i] *= of_tile.channel_factor[place(first + i).y];
    }
    if (params.product.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kBatchAccumulators; ++i) values[i] += of_tile.bias[place(first + i).y];
    }
  }

  template <class Half>
  TB_DEVICE static void narrow(const Batch& values, Words& words) {
#pragma unroll
    for (int i = 0; i < kBatchAccumulators / 2; ++i)
      words[i / 4][i % 4] = ptx::narrow_pair<Half>(values[2 * i], values[2 * i + 1]);
  }

  /// Where this lane's row of the matrices of 16 columns goes in a subtile. Channels that are rows
  /// are transposed on the way.
  [[nodiscard]] TB_DEVICE uint32_t place_in_subtile(int lane, int sixteen) const {
    const int row = warp % kWarpgroupWarps * kWarpRows;
    if constexpr (Shape::kTokensAreRows) return swizzled(row + lane % 16, 2 * sixteen + lane / 16);
    return swizzled(16 * sixteen + lane / 16 * 8 + lane % 8, row / 8 + lane / 8 % 2);
  }

  TB_DEVICE void store_in_subtiles(const Batch& values, int first_column) {
    constexpr int kSixteens = kSubtileColumns / 16;
    Words words;
    if (params.product.out.dtype == DType::bfloat16) {
      narrow<BFloat16>(values, words);
    } else {
      narrow<Float16>(values, words);
    }
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int first = 0; first < kBatchAccumulators / 8; first += kSixteens) {
      if (first > 0 && first_column + 16 * first >= width()) break;
      const SharedAddress to = ptx::shared_address(shared.subtiles[subtile.stage]);
      shared.subtile_empty[subtile.stage].wait(subtile.empty_parity());
#pragma unroll
      for (int i = 0; i < kSixteens; ++i)
        ptx::stmatrix<!Shape::kTokensAreRows>(to + place_in_subtile(lane, i), words[first + i]);
      __syncwarp();
      if (lane == 0) shared.subtile_full[subtile.stage].arrive();
      subtile.advance(SharedStorage<Shape>::kSubtiles, kConsumerWarpgroups);
    }
  }

  /// For outputs that TMA cannot write. A piece of the subtiles' memory turns the warp's
  /// into [token][channel], so that its stores are contiguous.
  TB_DEVICE void store_directly(const Batch& values, int first_column, const Tile& tile) const {
    constexpr int kPieceColumns = 32;
    constexpr int kPiece = kWarpRows * kPieceColumns;
    constexpr int kPitch = Shape::kTokensAreRows ? kPieceColumns : kWarpRows;
    static_assert(kConsumerWarps * kPiece * sizeof(float) <= sizeof(shared.subtiles));
    float* piece = reinterpret_cast<float*>(shared.subtiles) + warp * kPiece;
    const int lane = ptx::fresh_lane_index();
    const int last = params.scheduler.last_first_token();
    const int tokens =
        tile.first_token < last ? min(tile.tokens, last - tile.first_token) : tile.tokens;
    const auto spread = [](uint32_t index) { return index ^ (index / kWarpSize % 4 * 8); };
#pragma unroll 1
    for (int first = 0; first < kBatchAccumulators; first += kPieceColumns / 2) {
      // Indexing by `first` would take the values out of registers.
#pragma unroll
      for (int i = 0; i < kBatchAccumulators; ++i) {
        const int within = i % (kPieceColumns / 2);
        const int2 at =
            oriented<Shape>(accumulator_row(within, lane), accumulator_column(within, lane));
        if (i - within == first) piece[spread(at.x * kPitch + at.y)] = values[i];
      }
      __syncwarp();
      const int2 corner = oriented<Shape>(warp * kWarpRows, first_column + 2 * first);
#pragma unroll 2
      for (uint32_t index = lane; index < kPiece; index += kWarpSize) {
        const int token = corner.x + index / kPitch;
        if (token >= tokens) continue;
        store_output(params.product, tile.first_token + token,
                     tile.first_channel + corner.y + index % kPitch, piece[spread(index)]);
      }
      __syncwarp();
    }
  }
};

}  // namespace tightbit::cuda::prefill
