// The producer warps of the grouped kernel.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/grouped/shared_storage.cuh"

namespace tightbit::cuda::grouped {

/// `Operand::factor`, of the operand that lies so many bytes further on.
TB_DEVICE void start_factor(const Operand& operand, const FactorTable& simple, int64_t bytes,
                            int row, float& to) {
  const auto moved = [&](const void* data) { return static_cast<const uint8_t*>(data) + bytes; };
  if (simple.data != nullptr)
    return ptx::cp_async(&to,
                         reinterpret_cast<const float*>(moved(simple.data)) + row * simple.stride);
  const auto entry = [&](const ScaleTable& table) TB_INLINE_LAMBDA {
    if (!table.present()) return 1.0F;
    return table.entries.load(moved(table.data), table.row_offset(table.block_row(row)));
  };
  to = entry(operand.row_scale) * entry(operand.global_scale);
}

/// For a whole warp, which must keep ahead of tiles that take a few microseconds. Each load of its
/// own waits behind all the weight in flight, so it makes few, and copies the rest asynchronously.
TB_DEVICE void fetch_operands(const Params& p, const Work& work, Slot& slot) {
  constexpr int kPerBlock = kBlockChannels / kWarpSize;
  const Matmul& product = p.product;
  const Operand& w = product.w;
  const int64_t bytes = work.group * product.groups.weight_bytes;
  const auto moved = [&](const float* data) {
    return reinterpret_cast<const float*>(reinterpret_cast<const uint8_t*>(data) + bytes);
  };
  const int lane = lane_index();
  const int last = static_cast<int>(product.n) - 1;
  const auto channel = [&](int i) {
    return min(work.first_channel + i / kPerBlock * p.block_step + i % kPerBlock * kWarpSize + lane,
               last);
  };
  if (w.normalizers != nullptr) {
#pragma unroll
    for (int i = 0; i < kBlocks * kPerBlock; ++i)
      ptx::cp_async(&slot.normalizers[i * kWarpSize + lane], moved(w.normalizers) + channel(i));
  }
  slot.normalizers_full.arrive_after_cp_async();
  if (p.scaled && applies_to_accumulators(w.block_scale)) {
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) {
      const int own = work.first_channel + block * p.block_step + lane * kPerBlock;
      ptx::prefetch_to_l1(moved(first_block_scale(w.block_scale, own, product.n)));
    }
  }
#pragma unroll 1
  for (int i = 0; i < kBlocks * kPerBlock; ++i) {
    start_factor(w, p.w_factors, bytes, channel(i),
                 slot.of_blocks[i / kPerBlock].channel_factor[i % kPerBlock * kWarpSize + lane]);
  }

  ptx::wait_for_primary_grid();
  Bias bias = product.bias;
  bias.skip(work.group * product.groups.bias_stride);
#pragma unroll 1
  for (int block = 0; block < kBlocks; ++block) {
    float values[kPerBlock];
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i) values[i] = bias.at(channel(block * kPerBlock + i));
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i)
      slot.of_blocks[block].bias[i * kWarpSize + lane] = values[i];
  }
  const bool has_factors = product.x.row_scale.present() || product.x.global_scale.present();
#pragma unroll 1
  for (int row = lane; row < work.rows; row += 2 * kWarpSize) {
    const int next = min(row + kWarpSize, work.rows - 1);
    const int tokens[] = {has_factors ? p.token_of(work.first_row + row) : 0,
                          has_factors ? p.token_of(work.first_row + next) : 0};
    start_factor(product.x, p.x_factors, 0, tokens[0], slot.token_factors[row]);
    if (row + kWarpSize < work.rows)
      start_factor(product.x, p.x_factors, 0, tokens[1], slot.token_factors[next]);
  }
  slot.operands_full.arrive_after_cp_async();
  slot.operands_full.arrive();
}

/// Tiles differ in their rows, so with a counter each CTA claims the next as late as it can.
/// Otherwise they take them round-robin. Within a group the rows go first, so that the tiles which
/// share a part of the weight run at the same time.
template <bool MayClaim>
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
  [[maybe_unused]] uint32_t own = blockIdx.x;
  bool takes_large = MayClaim && p.usual_rows > 0;
  // Most CTAs go through all the ends before they find a tile.
  if (takes_large)
    ptx::prefetch_to_l1(static_cast<const int32_t*>(groups.ends.data) +
                        min(lane_index() * kWarpSize, groups.count - 1));
  GroupScan scan(groups.rows(p.product.m));
  // This CTA's next tile: its row of tiles among those of these 32 groups, and its place there.
  int token_tile = static_cast<int>(blockIdx.x) / p.channel_tiles;
  int place = static_cast<int>(blockIdx.x) - token_tile * p.channel_tiles;
#pragma unroll 1
  for (int first = 0;; first += kWarpSize) {
    if (first >= groups.count) {
      if (!takes_large) break;
      takes_large = false;
      first = 0;
      scan = GroupScan(groups.rows(p.product.m));
    }
    const int last = groups.count - 1;
    scan.next(groups.ends.at(min(first + lane_index(), last)), p.tokens);
    if (MayClaim && p.usual_rows > 0) scan.keep(takes_large, p.usual_rows);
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
      [[maybe_unused]] const uint32_t parity = state.full_parity();
      Slot& slot = publish(work);
      fetch_operands(p, work, slot);
      uint32_t step = gridDim.x;
      if constexpr (MayClaim) {
        if (groups.tile_counter != nullptr) {
          slot.nearly_loaded.wait(parity);
          if (lane_index() == 0) step += atomicAdd(groups.tile_counter, 1) - own;
          step = __shfl_sync(kAllLanes, step, 0);
          own += step;
        }
      }
      place += static_cast<int>(step);
      token_tile += place / p.channel_tiles;
      place %= p.channel_tiles;
    }
    token_tile -= scan.tiles();
  }
  publish({.first_row = scan.end()});
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

template <class Shared>
TB_DEVICE void load_weight(const Params& p, Shared& shared) {
  PipelineState state;
  for_each_work(shared.slots, [&](Slot& slot, uint32_t /*parity*/) TB_INLINE_LAMBDA {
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
          if (Shared::kClaimsTiles && k_tile == p.claiming_k_tile) slot.nearly_loaded.arrive();
        }
      }
    };
    p.w.template visit<Shared::kScheme, kTileK>(
        first_channel, is_reread ? ptx::Reuse::likely : ptx::Reuse::none, fill, matrix);
  });
}

/// Copies the tile's rows of x into the stages, swizzled as TMA would. Eight threads share 128
/// bytes of a row, so each has every eighth row.
template <class Traits, class Shared>
TB_DEVICE void gather_rows(const Params& p, Shared& shared, int thread) {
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
        for (int i = 0; i < Shared::kTokens / kRowStep; ++i) {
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
