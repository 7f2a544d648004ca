// What the warps of a prefill kernel share: its parameters, and its shared memory.
#pragma once

#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/sm90/prefill/config.h"
#include "cuda/matmul/sm90/prefill/scale_stages.cuh"
#include "cuda/matmul/sm90/prefill/stream_k.cuh"
#include "cuda/matmul/sm90/tensor_map.h"
#include "cuda/matmul/weights/w4a16.cuh"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::prefill {

/// Outputs leave through epilogue subtiles: a warpgroup's 64 rows by 64 columns, as
/// [token][channel].
inline constexpr int kSubtileColumns = kRowBytes / 2;
inline constexpr int kSubtileBytes = kSubtileColumns * kRowBytes;
static_assert(kSubtileColumns == kWarpgroupRows);

/// `Scaled` tiles are given block scales.
template <Scheme S, int Columns, bool Promotes, bool Scaled = false, bool HasAnyWidth = false>
struct TileShape {
  static constexpr Scheme kScheme = S;
  static constexpr bool kTokensAreRows = S == Scheme::w8a8;
  static constexpr int kColumns = Columns;
  static constexpr bool kScaled = Scaled;
  /// Whether a tile may have fewer columns: any multiple of 16.
  static constexpr bool kHasAnyWidth = HasAnyWidth;
  /// Whether an NF4 weight has its table, in the room of the last stages.
  static constexpr bool kHasNf4Table = HasAnyWidth && S == Scheme::w4a16;
  static constexpr bool kMayHaveHighLimbs = S == Scheme::w8a8 && !Promotes;
  static constexpr bool kHasStreamK = has_stream_k(S, Scaled);
  /// Promotion needs a second set of accumulators, so wide W8A8 tiles go in two parts.
  static constexpr int kParts = Columns > kScaledChannels ? 2 : 1;
  /// A stage's share of K.
  static constexpr int kStageK = kRowBytes / activation_bytes(S);
  static constexpr int kKTileStages = kTileK / kStageK;
};

/// The pipeline's stages, each of which is a tile's rows and then its columns.
struct StageLayout {
  static constexpr int kPipelineBytes = 192 * 1024;
  static constexpr int kMaxStages = 16;

  int columns;
  int rows_bytes;
  int bytes;
  int count;

  TB_HD constexpr StageLayout(int tile_columns, int weight_bytes, int table_bytes = 0)
      : columns(tile_columns),
        rows_bytes(round_up(weight_bytes, kTileAlignment)),
        bytes(rows_bytes + columns * kRowBytes),
        count(min_of((kPipelineBytes - table_bytes) / bytes, kMaxStages)) {}
};

/// A row and a column of a tile as a token and a channel.
template <class Shape>
TB_DEVICE int2 oriented(int row, int column) {
  return Shape::kTokensAreRows ? int2{row, column} : int2{column, row};
}

/// The high limbs of an INT8 x, and the columns of the weight that they meet: see outliers.h.
struct HighLimbs {
  CUtensorMap x;
  CUtensorMap w;
  /// On the device: how many K tiles they take. If that is all of K, the weight is the usual one.
  const int* k_tiles = nullptr;
};

struct Params {
  OperandLoader rows;
  CUtensorMap columns;
  /// The output, and the part of it before the last tile of tokens. Under stream-K two tiles that
  /// overlap may differ in their last bits, so only one may write there.
  CUtensorMap out;
  CUtensorMap out_before_last;
  /// Set if the shape is scaled.
  ScaleRoute scales;
  HighLimbs high;
  Matmul product;
  TileScheduler scheduler;
  StreamKWorkspace stream_k;
  StageLayout stages;
  int cluster;
  /// The stages that all of K takes, in whole K tiles.
  int k_steps;
  /// The tokens of one TMA store. They divide a tile's and a subtile's.
  int out_box_tokens;
  /// Whether `out` is set. It is for 16-bit outputs with aligned rows.
  bool has_out_map;
  /// Or by CTAs that run at the same time.
  bool reads_weight_once;
  bool has_token_factors;
  bool has_channel_factors;
};

template <class Shape>
struct SharedStorage {
  static constexpr int kTokens = Shape::kTokensAreRows ? kRows : Shape::kColumns;
  static constexpr int kChannels = Shape::kTokensAreRows ? Shape::kColumns : kRows;
  static constexpr StageLayout kWidest{Shape::kColumns,
                                       weight_stage_bytes(Shape::kScheme, kRows, Shape::kStageK)};
  static constexpr int kMaxStages = Shape::kHasAnyWidth ? StageLayout::kMaxStages : kWidest.count;
  /// Scales take the room of one.
  static constexpr int kSubtiles = Shape::kScaled ? 3 : 4;

  struct NoScales {};

  uint8_t stages[Shape::kHasAnyWidth ? StageLayout::kPipelineBytes : kWidest.count * kWidest.bytes];
  uint8_t subtiles[kSubtiles][kSubtileBytes];
  std::conditional_t<Shape::kScaled, ScaleStages<Shape::kParts>, NoScales> scales;
  EpilogueOperands<kTokens, kChannels> operands;
  TablesOf<Shape::kScheme> tables;
  StreamKHandoff handoffs[2];
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
  ptx::Mbarrier subtile_full[kSubtiles];
  ptx::Mbarrier subtile_empty[kSubtiles];
  ptx::Mbarrier operands_full;
  ptx::Mbarrier operands_empty;

  TB_DEVICE uint8_t* nf4_table() { return stages + sizeof(stages) - kNf4TableBytes; }

  /// A cluster has at most one part of a tile that starts at its first K tile, and one that does
  /// not.
  TB_DEVICE StreamKHandoff& handoff(const WorkTile& work) {
    return handoffs[work.k_tiles.first == 0 ? 1 : 0];
  }
};

/// A part of a tile has its share of the high limbs' K tiles.
TB_DEVICE KTileRange high_k_tiles(const Params& p, KTileRange part) {
  if (p.high.k_tiles == nullptr) return {0, 0};
  const int all = __shfl_sync(kAllLanes, __ldcg(p.high.k_tiles), 0);
  const int first = part.first * all / p.k_steps;
  return {first, part.end() * all / p.k_steps - first};
}

/// A constant, unless the shape has any width.
template <class Shape>
TB_DEVICE StageLayout stages_of(const Params& p) {
  constexpr StageLayout kFixed = SharedStorage<Shape>::kWidest;
  return Shape::kHasAnyWidth ? p.stages : kFixed;
}

}  // namespace tightbit::cuda::prefill
