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
      p_.w.template visit<Traits::kScheme, kTileK>(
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

  /// With fused quantization it loads no x, but still brings block scales and launches the next
  /// grid.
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
        constexpr int kBoxes = Cta::kFusesQuant ? 0 : Traits::kActivationBytes;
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
    if (cta_.has_other_tile()) {
      const auto half = static_cast<int>(product.n / 2);
      const bool is_gate = ptx::cluster_rank() < p_.config.split_k;
      const Tile other{.first_channel = tile.first_channel + (is_gate ? half : -half),
                       .channels = tile.channels};
      ptx::wait_for_primary_grid();
      cta_.group_storage().of_other_tile.fetch(product, other, lane_index(), kWarpSize);
    }
    ptx::wait_for_primary_grid();
    // The quantizer writes the tokens' scales.
    if constexpr (Cta::kFusesQuant) tile.tokens = 0;
    control.operands.fetch_rest(product, tile, lane_index(), kWarpSize);
    control.epilogue_ready.arrive();
  }

  const Cta& cta_;
  const Params& p_;
};

}  // namespace tightbit::cuda::decode
