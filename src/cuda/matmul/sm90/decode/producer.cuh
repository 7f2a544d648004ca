// The two producer warps of the decode kernel.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/decode/epilogue.cuh"

namespace tightbit::cuda::decode {

/// The dependent grid may start when this many K tiles of the weight are left to load. Its first
/// loads then queue behind our last, and keep the memory busy while we finish. Any sooner, and its
/// pipeline would be full by then.
inline constexpr int kDependentLead = 6;

template <class Cta>
class Producer {
 public:
  TB_DEVICE explicit Producer(const Cta& cta) : cta_(cta), p_(cta.p) {}

  TB_DEVICE void run(bool is_for_weight) const {
    // Producers need nothing from the cluster's barriers, but are counted at them.
    if (p_.is_clustered) ptx::cluster_arrive();
    if (is_for_weight) {
      load_weight();
      __syncwarp();
      load_epilogue_operands();
    } else {
      load_activations();
    }
    const Pipeline& own = is_for_weight ? p_.pipelines.w : p_.pipelines.x;
    if (cta_.work.k_tiles.count <= own.stages) wait_for_cluster();
    __syncwarp();
    if (p_.is_clustered && p_.reduction.syncs_first) ptx::cluster_sync_relaxed();
  }

 private:
  using Traits = typename Cta::Traits;

  /// A producer does this once, and before it waits for any stage to come back. Arriving would do
  /// for the hardware, but under racecheck the barrier holds until every warp waits at it.
  TB_DEVICE void wait_for_cluster() const {
    if (!p_.is_clustered) return;
    __syncwarp();
    ptx::cluster_wait();
  }

  /// Calls `body(k_tile, stage, full)` for each of the CTA's K tiles, once the consumers are done
  /// with the one that is so many `stages` before it.
  template <class Body>
  TB_DEVICE void for_each_empty_stage(int stages, const Body& body) const {
    auto& control = cta_.control();
    const KTileRange k_tiles = cta_.work.k_tiles;
    PipelineState filled;
    // One that starts a phase early passes at once, until it comes round to the first K tile.
    PipelineState drained{.stage = p_.pipelines.w.stages - stages, .phase = 1};
    int k_tile = k_tiles.first;
#pragma unroll 1
    while (k_tile < k_tiles.end()) {
      if (k_tile == k_tiles.first + stages) wait_for_cluster();
      const int round_end = min(k_tile + stages, k_tiles.end());
#pragma unroll 1
      for (int stage = 0; k_tile < round_end; ++stage, ++k_tile) {
        control.empty[drained.stage].wait(drained.full_parity());
        body(k_tile, stage, control.full[filled.stage]);
        filled.advance(p_.pipelines.w.stages);
        drained.advance(p_.pipelines.w.stages);
      }
    }
  }

  TB_DEVICE void load_weight() const {
    if (!cta_.product.weight_is_packed) ptx::wait_for_primary_grid();
    const auto produce = [&](bool is_reread, auto... matrix) TB_INLINE_LAMBDA {
      const auto fill = [&](const auto& load) TB_INLINE_LAMBDA {
        for_each_empty_stage(p_.pipelines.w.stages, [&](int k_tile, int stage, ptx::Mbarrier&) {
          if (ptx::elect_one())
            load(cta_.w_tile(stage).address(), k_tile, cta_.control().full[stage]);
        });
      };
      cta_.given.w.template visit<Traits::kScheme, kTileK>(
          cta_.work.tile.first_channel, is_reread ? ptx::Reuse::likely : ptx::Reuse::none, fill,
          matrix...);
    };
    if constexpr (Cta::kIsGrouped) {
      produce(cta_.work.of_group.has_neighbours, ptx::MatrixIndex{cta_.work.of_group.group});
    } else {
      // A stage of row-major 4-bit codes takes only half of each cache line.
      produce(cta_.product.m > Cta::kTokens || Traits::kScheme == Scheme::w4a4);
    }
  }

  /// The pipeline of x is too short to wait for DRAM.
  TB_DEVICE void prefetch_weight_scales() const {
    constexpr int kScalesPerSector = 8;
    const ScaleTable& table = cta_.product.w.block_scale;
    if (!applies_to_accumulators(table)) return;
    const KTileRange k_tiles = cta_.work.k_tiles;
    const Tile& tile = cta_.work.tile;
#pragma unroll 1
    for (int row = lane_index(); row < tile.channels; row += kWarpSize) {
      const float* first = first_block_scale(table, tile.first_channel + row, cta_.product.n);
#pragma unroll 1
      for (int i = 0; i < k_tiles.count + kScalesPerSector - 1; i += kScalesPerSector) {
        const int k_tile = k_tiles.first + min(i, k_tiles.count - 1);
        ptx::prefetch_to_l2(first + block_scale_offset(table, k_tile));
      }
      // One row then stands for the tile.
      if (table.block_rows >= tile.channels) break;
    }
  }

  /// Where the consumers fetch x, it still brings block scales and launches the next grid.
  TB_DEVICE void load_activations() const {
    const int stages = p_.pipelines.x.stages;
    const Tile& tile = cta_.work.tile;
    BlockScaleLoader<kWarpSize, kMaxScaledChannels + Cta::kTokens> scale_loader;
    if (cta_.is_scaled()) {
      scale_loader = {cta_.product, tile, /*with_tokens=*/!Cta::kFusesQuant};
      for (int stage = 0; stage < stages; ++stage) scale_loader.fill_absent(cta_.scales(stage));
      __threadfence_block();
      prefetch_weight_scales();
    }
    const int launch_from =
        cta_.work.k_tiles.end() - kDependentLead - (p_.pipelines.w.stages - stages);
    ptx::wait_for_primary_grid();
    const auto produce = [&](bool has_scales) TB_INLINE_LAMBDA {
      for_each_empty_stage(stages, [&](int k_tile, int stage, ptx::Mbarrier& full) {
        constexpr int kBoxes = Cta::kInput == Input::tma ? Traits::kActivationBytes : 0;
        if (ptx::elect_one()) {
          full.arrive_and_expect_tx(p_.x_bytes);
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            const int byte = (k_tile * kBoxes + box) * kRowBytes;
            ptx::tma_load(cta_.x_box(stage, box).address(), p_.x, {byte, tile.first_token}, full);
          }
        }
        if (k_tile >= launch_from) ptx::launch_dependents();
        if (!has_scales) return;
        scale_loader.start_copies(cta_.product, k_tile, cta_.scales(stage));
        full.arrive_after_cp_async();
      });
    };
    cta_.is_scaled() ? produce(true) : produce(false);
  }

  TB_DEVICE void load_epilogue_operands() const {
    const Matmul& product = cta_.product;
    auto& control = cta_.control();
    if (ptx::elect_one())
      control.epilogue_ready.arrive_and_expect_tx(Inbox<Cta>(cta_).bytes_from_other_ctas());
    Tile tile = cta_.work.tile;
    control.operands.fetch_of_weight(product, tile, lane_index(), kWarpSize);
    ptx::wait_for_primary_grid();
    if constexpr (Cta::kMode == Mode::fused) start_residual();
    if constexpr (Cta::kMode != Mode::dense) {
      if (p_.gating.has_halves()) load_other_operands();
    }
    // The quantizer writes the tokens' scales.
    if constexpr (Cta::kFusesQuant) tile.tokens = 0;
    control.operands.fetch_rest(product, tile, lane_index(), kWarpSize);
    if constexpr (Cta::kIsGrouped) {
      if (const PairWeights& weights = cta_.given.product.groups.weights; weights.apply) {
        const int pair = cta_.work.pair;
        if (lane_index() == 0)
          control.part_weight = weights.at(pair / weights.slots(), pair % weights.slots());
        control.operands_ready.arrive();
      }
    }
    control.epilogue_ready.arrive();
  }

  /// Of the up projection for a gate's tile, and the other way round.
  TB_DEVICE void load_other_operands() const {
    const bool is_gate = ptx::cluster_rank() < p_.config.split_k;
    Tile other{.first_channel = cta_.work.tile.first_channel, .channels = cta_.work.tile.channels};
    auto& operands = cta_.tail().of_other_tile;
    if constexpr (Cta::kMode == Mode::fused) {
      const FusedParams::Member& member = cta_.p.members[int{is_gate}];
      other.first_channel += member.first_channel - cta_.given.first_channel;
      operands.fetch(member.product, other, lane_index(), kWarpSize);
    } else {
      other.first_channel += is_gate ? p_.gating.gate_channels : -p_.gating.gate_channels;
      operands.fetch(cta_.product, other, lane_index(), kWarpSize);
    }
  }

  /// It lands with the other operands.
  TB_DEVICE void start_residual() const {
    constexpr int kPiece = sizeof(uint4) / sizeof(uint16_t);
    const Tile& tile = cta_.work.tile;
    const int channel = lane_index() * kPiece;
    if (cta_.given.residual == nullptr || channel >= tile.channels ||
        tile.first_channel + channel >= cta_.product.n)
      return;
#pragma unroll 1
    for (int token = 0; token < cta_.tokens(); ++token) {
      ptx::cp_async(
          ptx::shared_address(cta_.residual(token) + channel),
          cta_.given.residual + token * cta_.p.residual_stride + tile.first_channel + channel);
    }
  }

  const Cta& cta_;
  const Params& p_;
};

}  // namespace tightbit::cuda::decode
