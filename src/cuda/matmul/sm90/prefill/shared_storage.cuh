// What the warps of a prefill kernel share: its parameters, and its shared memory.
#pragma once

#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/sm90/prefill/config.h"
#include "cuda/matmul/sm90/prefill/scale_stages.cuh"
#include "cuda/matmul/sm90/tensor_map.h"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::prefill {

inline constexpr int kConsumerWarpgroups = kRows / kWarpgroupRows;
inline constexpr int kConsumerWarps = kConsumerWarpgroups * kWarpgroupWarps;

/// Outputs leave through epilogue subtiles: a warpgroup's 64 rows by 64 columns, as
/// [token][channel].
inline constexpr int kSubtileColumns = kRowBytes / 2;
inline constexpr int kSubtileBytes = kSubtileColumns * kRowBytes;
static_assert(kSubtileColumns == kWarpgroupRows);

/// The channels that must share their block scales.
inline constexpr int kScaledChannels = 128;

/// `Scaled` tiles are given block scales.
template <Scheme S, int Columns, bool Scaled = false>
struct TileShape {
  static constexpr Scheme kScheme = S;
  static constexpr bool kTokensAreRows = S == Scheme::w8a8;
  static constexpr int kColumns = Columns;
  static constexpr bool kScaled = Scaled;
  /// Promotion needs a second set of accumulators, so wide W8A8 tiles go in two parts.
  static constexpr int kParts = Columns > kScaledChannels ? 2 : 1;
  /// A stage's share of K.
  static constexpr int kStageK = kRowBytes / activation_bytes(S);
};

/// A row and a column of a tile as a token and a channel.
template <class Shape>
TB_DEVICE int2 oriented(int row, int column) {
  return Shape::kTokensAreRows ? int2{row, column} : int2{column, row};
}

struct Params {
  OperandLoader rows;
  CUtensorMap columns;
  CUtensorMap out;
  /// Set if the shape is scaled.
  ScaleRoute scales;
  Matmul product;
  TileScheduler scheduler;
  int cluster;
  /// The stages that one tile takes, in whole K tiles.
  int k_steps;
  /// Whether `out` is set. It is for 16-bit outputs with aligned rows.
  bool has_out_map;
  bool has_token_factors;
  bool has_channel_factors;
};

template <class Shape>
struct SharedStorage {
  static constexpr int kTokens = Shape::kTokensAreRows ? kRows : Shape::kColumns;
  static constexpr int kChannels = Shape::kTokensAreRows ? Shape::kColumns : kRows;
  static constexpr int kRowsBytes =
      round_up(weight_stage_bytes(Shape::kScheme, kRows, Shape::kStageK), kTileAlignment);
  static constexpr int kStageBytes = kRowsBytes + Shape::kColumns * kRowBytes;
  static constexpr int kStages = 192 * 1024 / kStageBytes;
  /// Scales take the room of one.
  static constexpr int kSubtiles = Shape::kScaled ? 3 : 4;

  struct NoScales {};

  uint8_t stages[kStages][kStageBytes];
  uint8_t subtiles[kSubtiles][kSubtileBytes];
  std::conditional_t<Shape::kScaled, ScaleStages<Shape::kParts>, NoScales> scales;
  EpilogueOperands<kTokens, kChannels> operands;
  TablesOf<Shape::kScheme> tables;
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];
  ptx::Mbarrier subtile_full[kSubtiles];
  ptx::Mbarrier subtile_empty[kSubtiles];
  ptx::Mbarrier operands_full;
  ptx::Mbarrier operands_empty;
};

}  // namespace tightbit::cuda::prefill
