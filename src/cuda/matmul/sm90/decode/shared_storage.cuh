// What the warps of a decode kernel share: its parameters, and its shared memory.
//
//   stages of x | stages of the weight | NF4's table | Control | block scales | inbox | tail |
//   x, if the consumers quantize or normalize it
//
// A large inbox lies over the stages instead. The tail is a TailStorage, or a residual's tile.
#pragma once

#include <array>

#include "backend/decoder.h"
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
  /// The CTAs that share the work: those of all the tiles whose outputs are added or gated.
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

/// What the grid's CTAs multiply.
enum class Mode : uint8_t { dense, grouped, fused };
/// How x reaches shared memory.
enum class Input : uint8_t { tma, quantizer, norm };

struct Operands {
  OperandLoader w;
  Matmul product;
};

/// An activation that the epilogue applies.
struct Gating {
  bool applies = false;
  Activation activation;
  /// The channels before the up projection's, or all of them.
  int gate_channels = 0;
  /// Whether it is SwiGLU by halves, to outputs that one store takes four of.
  bool is_usual = false;

  [[nodiscard]] TB_HD bool has_halves() const {
    return applies && activation.gate == Activation::Gate::first_half;
  }
};

struct Params {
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
  int tail_offset;
  int own_x_offset;
  bool is_clustered;
  /// Whether fp32 block scales multiply each K tile's accumulators.
  bool scaled;
  /// Whether `mma.sync` must add in the order of `wgmma`.
  bool batch_invariant;
  Reduction reduction;
  Gating gating;
  /// For Input::quantizer: how x is encoded, and where.
  Encoder encoder;
  QuantizerLayout quantizer;
};

struct SingleParams : Params {
  Operands operands;
};

struct FusedParams : Params {
  /// A weight, or a half of one, and where its tiles start in it and among the grid's channels.
  struct Member : Operands {
    int first_channel;
    int first_in_grid;
    /// Its columns of the residual, or null.
    const uint16_t* residual;
  };

  std::array<Member, FusedProducts::kMost> members;
  RowNorm norm;
  int64_t residual_stride;
  float residual_scale;
};

template <Scheme S, int Tokens>
struct Control {
  /// One pair serves both operands of a K tile. They go by the weight's stage.
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
  /// Its one phase ends when the operands below, and the inbox, are complete.
  ptx::Mbarrier epilogue_ready;
  /// For a token's weighted sum: the same for the operands alone, and this pair's weight.
  ptx::Mbarrier operands_ready;
  float part_weight;
  EpilogueOperands<Tokens, kMaxChannels> operands;
  TablesOf<S> tables;
};

struct alignas(16) TailStorage {
  /// For a gate, those of the tile that the other half of the cluster has.
  EpilogueOperands<4, kMaxChannels> of_other_tile;
  /// For a group, its own copy.
  Matmul product;
};

/// From one token of a residual's tile to the next, in elements. The padding spreads the banks.
TB_HD constexpr int residual_pitch(int channels) { return channels + 8; }

/// Where one K tile's operands are.
struct Stages {
  int w;
  int x;
};

/// One CTA's work, and the places of its operands. `MmaTraits` is one of scheme.h's.
template <class MmaTraits, int Tokens, Input I, Mode M>
struct Cta {
  using Traits = MmaTraits;
  using Accumulators = typename Traits::Accumulator[Tokens / 2];
  static constexpr int kTokens = Tokens;
  static constexpr Input kInput = I;
  static constexpr Mode kMode = M;
  static constexpr bool kFusesQuant = I == Input::quantizer;
  static constexpr bool kIsGrouped = M == Mode::grouped;

  const std::conditional_t<M == Mode::fused, FusedParams, Params>& p;
  /// As the kernel's parameters have them.
  const std::conditional_t<M == Mode::fused, FusedParams::Member, Operands>& given;
  /// For a group, a copy with its own weight and rows.
  const Matmul& product;
  uint8_t* memory;
  std::conditional_t<kIsGrouped, GroupWork, WorkTile> work;

  [[nodiscard]] TB_DEVICE auto& control() const {
    return *reinterpret_cast<Control<Traits::kScheme, Tokens>*>(memory + p.control_offset);
  }
  [[nodiscard]] TB_DEVICE TailStorage& tail() const {
    return *reinterpret_cast<TailStorage*>(memory + p.tail_offset);
  }
  [[nodiscard]] TB_DEVICE uint16_t* residual(int token) const {
    return reinterpret_cast<uint16_t*>(memory + p.tail_offset) +
           token * residual_pitch(work.tile.channels);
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
    return kFusesQuant ? work.index & (p.quantizer.cluster_tiles - 1) : 0;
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
