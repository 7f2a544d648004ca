// What the warps of a prefill kernel share: its parameters, and its shared memory.
#pragma once

#include "cuda/hopper/operand_feed.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/prefill_config.h"
#include "cuda/hopper/prefill_rounds.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/tensor_map.h"
#include "cuda/weights/quads.cuh"

namespace tightbit::cuda::prefill {

inline constexpr int kSummingGroups = kRows / kGroupRows;
inline constexpr int kSummingWarps = kSummingGroups * kGroupWarps;

/// Outputs leave through slabs: a warpgroup's 64 rows by 64 columns, as [token][channel].
inline constexpr int kSlabColumns = kRowBytes / 2;
inline constexpr int kSlabBytes = kSlabColumns * kRowBytes;
static_assert(kSlabColumns == kGroupRows);

/// The channels that must share their block scales.
inline constexpr int kScaledChannels = 128;

/// `Scaled` tiles are given block scales.
template <Source From, int Columns, bool Scaled = false>
struct TileShape {
  static constexpr Source kSource = From;
  static constexpr bool kTokensAreRows = From == Source::direct;
  static constexpr int kColumns = Columns;
  static constexpr bool kScaled = Scaled;
  /// Partial sums of 8-bit codes need registers of their own, so wide tiles go in two parts.
  static constexpr int kParts = Columns > kScaledChannels ? 2 : 1;
  /// A stage's share of K.
  static constexpr int kDepth = kRowBytes / activation_bytes(From);
};

/// A row and a column of a tile as a token and a channel.
template <class Shape>
TB_DEVICE int2 oriented(int row, int column) {
  return Shape::kTokensAreRows ? int2{row, column} : int2{column, row};
}

struct Params {
  OperandFeed rows;
  CUtensorMap columns;
  CUtensorMap out;
  /// Set if the shape is scaled.
  ScaleRoute scales;
  Matmul product;
  TileOrder order;
  int cluster;
  /// The stages that one tile takes, in whole depth blocks.
  int depth;
  /// Whether `out` is set. It is for 16-bit outputs with aligned rows.
  bool has_out_map;
  bool has_token_factors;
  bool has_channel_factors;
};

template <class Shape>
struct Memory {
  static constexpr int kTokens = Shape::kTokensAreRows ? kRows : Shape::kColumns;
  static constexpr int kChannels = Shape::kTokensAreRows ? Shape::kColumns : kRows;
  static constexpr int kRowsBytes =
      round_up(weight_stage_bytes(Shape::kSource, kRows, Shape::kDepth), kTileAlignment);
  static constexpr int kStageBytes = kRowsBytes + Shape::kColumns * kRowBytes;
  static constexpr int kStages = 192 * 1024 / kStageBytes;
  /// Scales take the room of one.
  static constexpr int kSlabs = Shape::kScaled ? 3 : 4;

  struct NoScales {};

  uint8_t ring[kStages][kStageBytes];
  uint8_t slabs[kSlabs][kSlabBytes];
  std::conditional_t<Shape::kScaled, ScaleRounds<Shape::kParts>, NoScales> scales;
  EpilogueTerms<kTokens, kChannels> terms;
  TablesOf<Shape::kSource> tables;
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];
  ptx::Barrier slab_full[kSlabs];
  ptx::Barrier slab_empty[kSlabs];
  ptx::Barrier terms_full;
  ptx::Barrier terms_empty;
};

}  // namespace tightbit::cuda::prefill
