// What the warps of a decode kernel share: its parameters, and its shared memory.
//
//   stages of x | stages of the weight | Control | block scales | inbox | GroupStorage | the
//   quantizer's
//
// A large inbox lies over the stages instead. Only some kernels have the last two.
#pragma once

#include "cuda/convert/codec.cuh"
#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/common/group_tiles.cuh"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::decode {

/// How a tile's parts are added up: see epilogue.cuh.
struct Reduction {
  /// The CTAs that share the work: those of a tile, or of a gate's tile and an up projection's.
  FastDivisor ctas;
  int parts;
  int inbox_offset;
  /// Whether a tile has one part, whose outputs go straight from the accumulators.
  bool is_direct;
  /// Whether no CTA may send before all have left the mainloop.
  bool syncs_first;
  /// Whether one store takes four 16-bit outputs.
  bool stores_quads;
};

struct Params {
  OperandLoader w;
  CUtensorMap x;
  TileScheduler scheduler;
  MatmulConfig config;
  /// The warps that cover the channels once.
  FastDivisor row_warps;
  /// The warpgroups that share the same channels.
  int k_slices;
  Pipelines pipelines;
  /// Of one stage. A TMA box has no rows beyond the last token, whose accumulators nothing reads.
  int x_bytes;
  int control_offset;
  int group_offset;
  int quantizer_offset;
  bool is_clustered;
  /// Whether fp32 block scales multiply each K tile's accumulators.
  bool scaled;
  Reduction reduction;
  Matmul product;
  /// For `FusesQuant`: how x is encoded, and where.
  Encoder encoder;
  QuantizerLayout quantizer;
};

template <Scheme S, int Tokens>
struct Control {
  /// One pair serves both operands of a K tile. They go by the weight's stage.
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
  /// Its one phase ends when the operands below, and the inbox, are complete.
  ptx::Mbarrier epilogue_ready;
  EpilogueOperands<Tokens, kMaxChannels> operands;
  TablesOf<S> tables;
};

struct GroupStorage {
  Matmul product;
  /// Those of the tile that the other half of the cluster has.
  EpilogueOperands<kMaxGroupedTokens, kMaxChannels> of_other_tile;
};

/// Where one K tile's operands are.
struct Stages {
  int w;
  int x;
};

/// One CTA's work, and the places of its operands. `MmaTraits` is one of scheme.h's.
template <class MmaTraits, int Tokens, bool FusesQuant, bool IsGrouped>
struct Cta {
  using Traits = MmaTraits;
  using Accumulators = typename Traits::Accumulator[Tokens / 2];
  static constexpr int kTokens = Tokens;
  static constexpr bool kFusesQuant = FusesQuant;
  static constexpr bool kIsGrouped = IsGrouped;

  const Params& p;
  const Matmul& product;
  uint8_t* memory;
  std::conditional_t<IsGrouped, GroupWork, WorkTile> work;

  [[nodiscard]] TB_DEVICE auto& control() const {
    return *reinterpret_cast<Control<Traits::kScheme, Tokens>*>(memory + p.control_offset);
  }
  [[nodiscard]] TB_DEVICE GroupStorage& group_storage() const {
    return *reinterpret_cast<GroupStorage*>(memory + p.group_offset);
  }
  [[nodiscard]] TB_DEVICE bool is_scaled() const { return Traits::kPromotes && p.scaled; }
  /// Those of the tile that exist.
  [[nodiscard]] TB_DEVICE int tokens() const {
    return min(Tokens, static_cast<int>(product.m) - work.tile.first_token);
  }
  [[nodiscard]] TB_DEVICE int consumer_warps() const {
    return p.config.warpgroups * kWarpgroupWarps;
  }

  /// The output tiles in this cluster, a power of two, and this CTA's among them. Its rank in the
  /// cluster is tile_rank * split_k + split.
  [[nodiscard]] TB_DEVICE int tile_rank() const {
    return FusesQuant ? work.index & (p.quantizer.cluster_tiles - 1) : 0;
  }
  /// Whether the cluster also has the up projection of this gate, or the gate of this one.
  [[nodiscard]] TB_DEVICE bool has_other_tile() const {
    return IsGrouped && gated_tiles(p.product.groups) == 2;
  }

  /// A K tile of x is one box of [tokens x 128 bytes], or two if x has 16 bits.
  [[nodiscard]] TB_DEVICE StageTile x_box(uint32_t stage, uint32_t box) const {
    constexpr uint32_t kBoxBytes = Tokens * kRowBytes;
    return {ptx::shared_address(memory), stage, Traits::kActivationBytes * kBoxBytes,
            box * kBoxBytes};
  }
  [[nodiscard]] TB_DEVICE StageTile w_tile(uint32_t stage, uint32_t offset = 0) const {
    return {ptx::shared_address(memory), stage, static_cast<uint32_t>(p.pipelines.w.stage_bytes),
            p.pipelines.x.bytes() + offset};
  }
  /// The block scales that come with a stage of x: the channels', and then the tokens'.
  [[nodiscard]] TB_DEVICE float* scales(int stage) const {
    return reinterpret_cast<float*>(&control() + 1) + stage * (work.tile.channels + Tokens);
  }
};

}  // namespace tightbit::cuda::decode
