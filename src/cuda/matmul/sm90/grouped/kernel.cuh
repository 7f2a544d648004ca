// The grouped kernel: rows that are sorted by expert, each by its expert's weight, on `wgmma` and
// TMA. It is persistent and warp-specialized, and finds its tiles on the device.
//
//   producer warpgroup            shared memory             2 consumer warpgroups
//
//   scheduler warp ------------>  slots: tile, scales, bias ---> all other warps
//   weight warp   --TMA-------->  stages: [x | block | block] -> decode, wgmma, promote
//   2 gather warps --cp.async-->                                 epilogue, in registers
//
// The operands are swapped, as in the decode kernel. A tile is 16 to 128 rows of one group, by two
// blocks of 128 channels. Each warpgroup has 64 channels of both, so for an expert's first product
// the blocks are a part of the gate and the matching part of the up projection. A tile's `wgmma`s
// are only as wide as its rows need, and so one kernel serves groups of any size: small ones at the
// memory's speed, and large ones at the tensor cores'.
//
// With 4-bit codes and small groups, two CTAs with half the registers and stages share each SM.
//
// The rows of x may lie anywhere. The gather warps fetch them by index, so the tokens are never
// copied into the experts' order. Nothing is split along K, and no CTA waits for another.
#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul/sm90/grouped/consumer.cuh"
#include "cuda/matmul/sm90/grouped/epilogue.cuh"
#include "cuda/matmul/sm90/grouped/producer.cuh"

namespace tightbit::cuda::grouped {

enum ProducerWarp : int { kWeightWarp, kSchedulerWarp, kFirstGatherWarp };

inline constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
inline constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;
template <bool IsNarrow>
inline constexpr int kConsumerRegisters = IsNarrow ? 104 : 232;
template <bool IsNarrow>
inline constexpr int kProducerRegisters = IsNarrow ? 32 : 40;

/// Ends with no barrier. A warp initializes one mbarrier at a time, so all take a share.
template <class Traits, class Shared>
TB_DEVICE void prepare_shared(const Params& p, Shared& shared, int warp) {
  const bool is_scaled = Traits::kPromotes && p.scaled;
  if (ptx::elect_one()) {
    if (warp == kWeightWarp) p.w.prefetch_tensor_maps();
    if (warp < kSlots) {
      shared.slots[warp].work_full.init(1);
      shared.slots[warp].normalizers_full.init(kWarpSize);
      shared.slots[warp].operands_full.init(2 * kWarpSize);
      shared.slots[warp].nearly_loaded.init(1);
      shared.slots[warp].empty.init(kThreads - kWarpSize);
    } else {
#pragma unroll 1
      for (int stage = warp - kSlots; stage < p.stages.count;
           stage += kThreads / kWarpSize - kSlots) {
        shared.full[stage].init(kBlocks + kGatherThreads);
        shared.empty[stage].init(is_scaled ? kConsumerThreads : kConsumerWarps);
      }
    }
    ptx::fence_barrier_init();
  }
  if (is_scaled && !p.product.x.block_scale.present()) {
    for (int i = threadIdx.x; i < p.stages.count * p.tokens; i += kThreads)
      shared.x_scales[i] = 1.0F;
  }
  if constexpr (Traits::kScheme == Scheme::w4a8) {
    if (p.product.w.is<Nvfp4>()) shared.tables.fill(threadIdx.x, kThreads);
  }
}

/// For all the grid's consumers.
TB_DEVICE void clear_rows_from(int first_row, const Matmul& product) {
  ptx::wait_for_primary_grid();
  const Output& out = product.out;
#pragma unroll 1
  for (int64_t row = first_row + blockIdx.x; row < product.m; row += gridDim.x) {
#pragma unroll 1
    for (int channel = threadIdx.x - kWarpgroupThreads; channel < product.n;
         channel += kConsumerThreads)
      store_float(out.data, out.dtype, row * out.stride + channel, 0.0F);
  }
}

template <class Traits, bool IsNarrow>
__global__ void __launch_bounds__(kThreads, IsNarrow ? 2 : 1)
    hopper_grouped(const __grid_constant__ Params p) {
  using Shared = SharedStorage<Traits::kScheme, IsNarrow>;
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_index();
  prepare_shared<Traits>(p, shared, warp);
  __syncthreads();

  if (warp < kWarpgroupWarps) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters<IsNarrow>>();
    if (warp == kWeightWarp) {
      load_weight(p, shared);
    } else if (warp == kSchedulerWarp) {
      schedule<Shared::kClaimsTiles>(p, shared.slots);
    } else {
      gather_rows<Traits>(p, shared, threadIdx.x - kFirstGatherWarp * kWarpSize);
    }
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters<IsNarrow>>();
    const int row = (warp - kWarpgroupWarps) * kWarpRows;
    Consumer<Traits, Shared> consumer(p, shared, row);
    const Work rest =
        for_each_work(shared.slots, [&](Slot& slot, uint32_t parity) TB_INLINE_LAMBDA {
          typename Consumer<Traits, Shared>::Sums sums;
          slot.normalizers_full.wait(parity);
          consumer.run(slot, sums);
          slot.operands_full.wait(parity);
          Epilogue(p, slot, row).write(sums);
        });
    if (p.product.groups.clears_rest) clear_rows_from(rest.first_row, p.product);
  }
}

template <Scheme S>
void launch_grouped(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                    const Queue& queue) {
  static_assert(sizeof(SharedStorage<S, false>) <= kSm90SharedBytes);
  static_assert(2 * sizeof(SharedStorage<S, true>) < kSm90SharedBytes - 1024);
  const Groups& groups = product.groups;
  const bool has_halves = gated_tiles(groups) == 2;
  const auto width = static_cast<int>(has_halves ? product.n / 2 : product.n);
  const int tile_step = (has_halves ? 1 : kBlocks) * kBlockChannels;
  // So many K tiles hide the latency of a claim.
  constexpr int kClaimingLead = 5;
  const auto k_tiles = static_cast<int>(ceil_div(product.k, kTileK));
  const Params params{
      .w = {S,
            product.w,
            product.n,
            product.k,
            kBlockChannels,
            kTileK,
            {groups.count, groups.weight_bytes}},
      .product = product,
      .w_factors = FactorTable(product.w),
      .x_factors = FactorTable(product.x),
      .stages = {S, product.w, config.tokens},
      .tokens = config.tokens,
      .slots_of_token = FastDivisor(groups.gathered.slots),
      .channel_tiles = ceil_div(width, tile_step),
      .tile_step = tile_step,
      .block_step = has_halves ? width : kBlockChannels,
      .k_tiles = k_tiles,
      .claiming_k_tile = max_of(k_tiles - kClaimingLead, 0),
      .usual_rows = usual_rows(S, product),
      .scaled = scales_accumulators(product),
      .stores_quads = can_store_quads(product.out, product.n),
  };
  const auto run = [&]<class Traits, bool IsNarrow>(Traits, std::bool_constant<IsNarrow>) {
    const int64_t tiles = most_token_tiles(product, config.tokens) * params.channel_tiles;
    const Grid grid{min_of(tiles, int64_t{IsNarrow ? 2 : 1} * queue.target.processors), kThreads,
                    sizeof(SharedStorage<S, IsNarrow>)};
    launch<hopper_grouped<Traits, IsNarrow>>(grid, params, queue);
  };
  visit_element<S>(product, [&]<class Element>(Element) {
    visit_traits<S, Element>(product, [&](auto traits) {
      if constexpr (has_narrow_kernel(S)) {
        if (is_narrow(S, config.tokens)) return run(traits, std::true_type{});
      }
      run(traits, std::false_type{});
    });
  });
}

/// The table's row for one scheme.
template <Scheme S>
constexpr MatmulKernel describe(const char* name) {
  MatmulKernel kernel = describe_scheme<S>(name, "a persistent grid takes each group's tiles");
  kernel.needs = sm90_needs(S);
  kernel.accepts = [](const Matmul& product, const Target&) {
    return !product.is_empty() && product.groups.unsorted.pairs == 0 &&
           !(product.has_integer_sums() && product.has_zero_points()) && scheme_accepts(S, product);
  };
  kernel.suits = fills_gpu;
  kernel.choose = [](const Matmul& product, const Target&) { return choose(S, product); };
  kernel.can_activate = [](const Matmul& product) {
    const PendingQuantization& quantization = product.quantization;
    return can_activate(product) &&
           !(quantization.is_pending && quantization.dtype == DType::float32);
  };
  kernel.gathers = true;
  kernel.launch = launch_grouped<S>;
  return kernel;
}

}  // namespace tightbit::cuda::grouped
