// The producer warps of the grouped kernel.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/grouped/shared_storage.cuh"

namespace tightbit::cuda::grouped {

/// For a whole warp. What the consumers read of the weight by themselves, it brings into the cache.
TB_DEVICE void fetch_operands(const Params& p, const Work& work, Slot& slot) {
  Matmul product = p.product;
  product.groups.select(work.group, product.w, product.bias);
  if (product.w.normalizers != nullptr) {
#pragma unroll
    for (int i = 0; i < kBlocks * kBlockChannels; i += kWarpSize) {
      const int channel = work.first_channel + i / kBlockChannels * p.block_step +
                          i % kBlockChannels + lane_index();
      ptx::cp_async(&slot.normalizers[i + lane_index()],
                    product.w.normalizers + min_of<int64_t>(channel, product.n - 1));
    }
  }
  slot.normalizers_full.arrive_after_cp_async();
#pragma unroll 1
  for (int block = 0; block < kBlocks; ++block) {
    const Tile tile{.first_channel = work.first_channel + block * p.block_step,
                    .channels = kBlockChannels};
    const int64_t own = min_of<int64_t>(
        tile.first_channel + lane_index() * (kBlockChannels / kWarpSize), product.n - 1);
    if (p.scaled && product.w.block_scale.present())
      ptx::prefetch_to_l1(first_block_scale(product.w.block_scale, own, product.n));
    slot.of_blocks[block].fetch_of_weight(product, tile, lane_index(), kWarpSize);
    ptx::wait_for_primary_grid();
    slot.of_blocks[block].fetch_rest(product, tile, lane_index(), kWarpSize);
  }
  const bool has_factors = product.x.row_scale.present() || product.x.global_scale.present();
#pragma unroll 1
  for (int row = lane_index(); row < work.rows; row += kWarpSize)
    slot.token_factors[row] = has_factors ? product.x.factor(p.token_of(work.first_row + row)) : 1;
}

/// The CTAs take the tiles round-robin. Within a group the rows go first, so that the tiles which
/// share a part of the weight run at the same time.
TB_DEVICE void schedule(const Params& p, Slot (&slots)[kSlots]) {
  const Groups& groups = p.product.groups;
  if (!groups.is_ready) ptx::wait_for_primary_grid();
  PipelineState state;
  const auto publish = [&](const Work& work) -> Slot& {
    Slot& slot = slots[state.stage];
    slot.empty.wait(state.empty_parity());
    state.advance(kSlots);
    if (lane_index() == 0) {
      slot.work = work;
      slot.work_full.arrive();
    }
    return slot;
  };
  GroupScan scan(groups.rows(p.product.m));
  // This CTA's next tile: its row of tiles among those of these 32 groups, and its place there.
  int token_tile = static_cast<int>(blockIdx.x) / p.channel_tiles;
  int place = static_cast<int>(blockIdx.x) - token_tile * p.channel_tiles;
#pragma unroll 1
  for (int first = 0; first < groups.count; first += kWarpSize) {
    const int last = groups.count - 1;
    scan.next(groups.ends.at(min(first + lane_index(), last)), p.tokens);
#pragma unroll 1
    while (token_tile < scan.tiles()) {
      const GroupScan::Found found = scan.find(token_tile);
      const int64_t index = int64_t{found.within} * p.channel_tiles + place;
      const auto channel_tile = static_cast<int>(index / found.tiles);
      // The short tile's place moves on, or some CTAs would always get it.
      const auto piece = static_cast<int>((index + channel_tile) % found.tiles);
      const int first_row = found.start + piece * p.tokens;
      const Work work{first + found.lane, first_row, min(p.tokens, found.end - first_row),
                      channel_tile * p.tile_step, found.tiles > 1};
      Slot& slot = publish(work);
      fetch_operands(p, work, slot);
      slot.operands_full.arrive();
      place += static_cast<int>(gridDim.x);
      token_tile += place / p.channel_tiles;
      place %= p.channel_tiles;
    }
    token_tile -= scan.tiles();
  }
  publish({.first_row = scan.end()});
}

template <Scheme S>
TB_DEVICE void load_weight(const Params& p, SharedStorage<S>& shared) {
  PipelineState state;
  for_each_work(shared.slots, [&](const Slot& slot, uint32_t /*parity*/) TB_INLINE_LAMBDA {
    const int first_channel = warp_uniform(slot.work.first_channel);
    const ptx::MatrixIndex matrix{warp_uniform(slot.work.group)};
    const bool is_reread = warp_uniform(slot.work.has_neighbours) != 0;
    const auto fill = [&](const auto& load) TB_INLINE_LAMBDA {
#pragma unroll 1
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, state.advance(p.stages.count)) {
        const SharedAddress to =
            ptx::shared_address(shared.stages) + state.stage * p.stages.bytes + p.stages.x_bytes;
        shared.empty[state.stage].wait(state.empty_parity());
        if (ptx::elect_one()) {
          load(to, k_tile, shared.full[state.stage]);
          load(to + p.stages.block_bytes, k_tile, shared.full[state.stage], p.block_step);
        }
      }
    };
    p.w.template visit<S, kTileK>(first_channel, is_reread ? ptx::Reuse::likely : ptx::Reuse::none,
                                  fill, matrix);
  });
}

/// Copies the tile's rows of x into the stages, swizzled as TMA would. Eight threads share 128
/// bytes of a row, so each has every eighth row.
template <class Traits>
TB_DEVICE void gather_rows(const Params& p, SharedStorage<Traits::kScheme>& shared, int thread) {
  constexpr int kPieces = kRowBytes / sizeof(uint4);
  constexpr int kRowStep = kGatherThreads / kPieces;
  constexpr int kBoxes = Traits::kActivationBytes;
  const Operand& x = p.product.x;
  const int own_row = thread / kPieces;
  const int row_bytes = static_cast<int>(p.product.k) * kBoxes - thread % kPieces * sizeof(uint4);
  const bool has_scales = Traits::kPromotes && p.scaled && x.block_scale.present();
  ptx::wait_and_launch_dependents();

  PipelineState state;
  for_each_work(shared.slots, [&](const Slot& slot, uint32_t /*parity*/) TB_INLINE_LAMBDA {
    const int rows = warp_uniform(slot.work.rows);
    // Each thread looks up two of the rows that it shares.
    const auto kept_row = [&](int i) {
      return own_row + (i * kPieces + thread % kPieces) * kRowStep;
    };
    int tokens[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      tokens[i] = p.token_of(slot.work.first_row + min(kept_row(i), rows - 1));
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, state.advance(p.stages.count)) {
      const SharedAddress to = ptx::shared_address(shared.stages) + state.stage * p.stages.bytes +
                               swizzled(own_row, thread % kPieces);
      const int first_byte = k_tile * kBoxes * kRowBytes;
      const uint8_t* const from = x.data + first_byte + thread % kPieces * sizeof(uint4);
      const auto copy_rows = [&](const auto& copy) TB_INLINE_LAMBDA {
#pragma unroll
        for (int i = 0; i < kMaxTokens / kRowStep; ++i) {
          if (i % 2 == 0 && i * kRowStep >= rows) break;
          const uint32_t token = __shfl_sync(kAllLanes, tokens[i / kPieces], i % kPieces, kPieces);
          const uint8_t* const row = from + token * x.stride;
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            copy(to + box * p.stages.box_bytes + i * kRowStep * kRowBytes, row + box * kRowBytes,
                 box);
          }
        }
      };
      shared.empty[state.stage].wait(state.empty_parity());
      if ((k_tile + 1) * kTileK <= p.product.k) {
        copy_rows([](SharedAddress at, const uint8_t* row, int) { ptx::cp_async(at, row); });
      } else {
        copy_rows([&](SharedAddress at, const uint8_t* row, int box) TB_INLINE_LAMBDA {
          const int valid = clamped(row_bytes - first_byte - box * kRowBytes, 0, 16);
          ptx::cp_async(at, valid > 0 ? row : x.data, valid);
        });
      }
      if (has_scales) {
        const float* of_k_tile = static_cast<const float*>(x.block_scale.data) +
                                 block_scale_offset(x.block_scale, k_tile);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (kept_row(i) < rows) {
            ptx::cp_async(&shared.x_scales[state.stage * p.tokens + kept_row(i)],
                          of_k_tile + tokens[i] * x.block_scale.strides.row);
          }
        }
      }
      shared.full[state.stage].arrive_after_cp_async();
    }
  });
}

}  // namespace tightbit::cuda::grouped
