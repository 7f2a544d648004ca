// out[M, N] = x[M, K] * w[N, K].T on any GPU from sm_80 on: a multistage `cp.async` pipeline, and
// `mma.sync`. There is no warp specialization, so every warp both loads and multiplies.
//
//   all warps --cp.async--> 2 to 4 stages of one K tile each: [w | x], and any fp32 block scales
//   each warp <-- ldmatrix x; decode w in registers (W8A8: ldmatrix) --> mma.sync
//   epilogue: accumulators -> shared memory, as [token][channel] -> scales and bias -> out
//
// A CTA computes 16 tokens by 64 channels, or 64 or 128 tokens by 128 channels. The operands are
// swapped: channels take the MMA's M of 16, and tokens its N of 8, so one mainloop serves one token
// or thousands. When there are too few tiles to fill the GPU, split-K CTAs write their accumulators
// to the workspace, and `reduce_split_k` adds those in order. A grouped product never splits K.
#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/common/group_tiles.cuh"
#include "cuda/matmul/sm80/config.h"
#include "cuda/matmul/sm80/copies.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/ptx/mma.cuh"

namespace tightbit::cuda::mma {

struct Params {
  Matmul product;
  TileScheduler scheduler;
  int split_k;
  /// [tile][split][token][channel], if K is split.
  void* parts;
};

/// A tile of that many tokens, and the part of it that one warp computes.
template <int Tokens>
struct TileShape {
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = channels_for(Tokens);
  static constexpr int kWarpTokens = min_of(Tokens, 64);
  static constexpr int kWarpChannels = kChannels / 4;
  static constexpr int kThreads = Tokens / kWarpTokens * 4 * kWarpSize;

  template <class Acc>
  TB_DEVICE static Quad<Acc>& part(const Params& p, int64_t cta, int token, int channel) {
    Acc* acc = static_cast<Acc*>(p.parts) + (cta * Tokens + token) * kChannels + channel;
    return *reinterpret_cast<Quad<Acc>*>(acc);
  }
};

/// A grouped product's copy lies after this.
template <class Traits, class Shape, bool IsGrouped>
union SharedStorage {
  static constexpr int kRows = Shape::kChannels + Shape::kTokens;
  static constexpr int kWeightBytes = weight_stage_bytes(Traits::kScheme, Shape::kChannels, kTileK);
  static constexpr int kStageBytes =
      kWeightBytes + Traits::kActivationBytes * Shape::kTokens * kRowBytes;
  static constexpr int kStages =
      clamped((IsGrouped && Traits::kPromotes ? 92 : 96) * 1024 / kStageBytes, 2, 4);

  struct {
    uint8_t stages[kStages][kStageBytes];
    float scales[kStages][Traits::kPromotes ? kRows : 1];
  } mainloop;
  struct {
    uint8_t acc[AccumulatorTile<float>::bytes(Shape::kTokens, Shape::kChannels)];
    EpilogueOperands<Shape::kTokens, Shape::kChannels> operands;
  } epilogue;
};

/// acc += w * x.T over one stage. `w` is the stage's weights, and `x` the warp's first token.
template <class Traits, class Shape, int RowGroups, int Count>
TB_DEVICE void multiply_stage(typename Traits::MmaAccumulator (&acc)[RowGroups][Count],
                              DecoderOf<Traits, kTileK> (&decoders)[RowGroups], int k_tile,
                              SharedAddress w, int first_row, SharedAddress x) {
  using Element = typename Traits::Element;
  using Four = typename Traits::MmaAccumulator[4];
  const int lane = lane_index();
#pragma unroll 1
  for (int part = 0; part < Traits::kActivationBytes; ++part, x += Shape::kTokens * kRowBytes) {
    uint32_t weights[RowGroups][kSteps][4];
    if constexpr (Traits::kScheme == Scheme::w8a8) {
#pragma unroll
      for (int i = 0; i < RowGroups * kSteps; ++i) {
        ptx::ldmatrix(weights[i / kSteps][i % kSteps],
                      w + (first_row + i / kSteps * kWarpRows) * kRowBytes +
                          swizzled(lane % 16, i % kSteps * 2 + lane / 16));
      }
    } else {
      decoders[0].visit([&](auto variant) {
#pragma unroll
        for (int group = 0; group < RowGroups; ++group) {
          const auto raw = decoders[group].load(variant, w, part);
          decoders[group].decode(variant, raw, 2 * k_tile + part + 1, weights[group]);
        }
      });
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int token = 0; token < Shape::kWarpTokens; token += 16) {
        uint32_t tokens[4];
        ptx::ldmatrix(tokens, x + token * kRowBytes +
                                  swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
        for (int group = 0; group < RowGroups; ++group) {
          auto* fours = reinterpret_cast<Four*>(&acc[group][token / 2]);
          ptx::mma(Element{}, fours[0], weights[group][step], tokens[0], tokens[1]);
          ptx::mma(Element{}, fours[1], weights[group][step], tokens[2], tokens[3]);
        }
      }
    }
  }
}

template <class Traits, class Shape, bool IsGrouped>
TB_DEVICE void multiply_tile(const Params& p, const Matmul& product, const WorkTile& work) {
  using Layout = SharedStorage<Traits, Shape, IsGrouped>;
  using Accumulator = typename Traits::Accumulator;
  constexpr int kStages = Layout::kStages;
  constexpr int kRowGroups = Shape::kWarpChannels / kWarpRows;
  constexpr int kAccumulators = Shape::kWarpTokens / 2;
  constexpr int kWeightBytes = Layout::kWeightBytes;

  extern __shared__ __align__(kRowBytes) uint8_t bytes[];
  auto& shared = *reinterpret_cast<Layout*>(bytes);
  const Tile tile = work.tile;
  const KTileRange k_tiles = work.k_tiles;
  const int warp = threadIdx.x / kWarpSize;
  const int warp_channel = warp % 4 * Shape::kWarpChannels;
  const int warp_token = warp / 4 * Shape::kWarpTokens;

  const BlockScaleLoader<Shape::kThreads, Layout::kRows> scale_loader(product, tile);
  const auto start_stage = [&](int k_tile) {
    if (k_tile < k_tiles.count) {
      const int stage = k_tile % kStages;
      const int first = (k_tiles.first + k_tile) * kTileK;
      const SharedAddress w = ptx::shared_address(shared.mainloop.stages[stage]);
      copy_weights<Traits::kScheme, Shape::kChannels, Shape::kThreads>(
          w, product, tile.first_channel, k_tiles.first + k_tile);
#pragma unroll
      for (int part = 0; part < Traits::kActivationBytes; ++part) {
        copy_tile<Shape::kTokens, Shape::kThreads>(
            w + kWeightBytes + part * Shape::kTokens * kRowBytes, product.x, tile.first_token,
            product.m, first * Traits::kActivationBytes + part * kRowBytes,
            product.k * Traits::kActivationBytes);
      }
      if constexpr (Traits::kPromotes) {
        scale_loader.start_copies(product, k_tiles.first + k_tile, shared.mainloop.scales[stage]);
      }
    }
    ptx::cp_async_commit();
  };
  for (int k_tile = 0; k_tile < kStages - 1; ++k_tile) start_stage(k_tile);
  if constexpr (Traits::kPromotes) {
    for (float* scales : shared.mainloop.scales) scale_loader.fill_absent(scales);
  }
  DecoderOf<Traits, kTileK> decoders[kRowGroups];
  if constexpr (Traits::kScheme != Scheme::w8a8) {
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      decoders[group] = {
          product,
          {tile.first_channel, tile.channels, warp_channel + group * kWarpRows, 2 * k_tiles.first}};
    }
  }

  Accumulator acc[kRowGroups][kAccumulators] = {};
  for (int k_tile = 0; k_tile < k_tiles.count; ++k_tile) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();  // This stage has landed, and every warp is done with the one before.
    start_stage(k_tile + kStages - 1);

    const int stage = k_tile % kStages;
    const SharedAddress w = ptx::shared_address(shared.mainloop.stages[stage]);
    const SharedAddress x =
        ptx::shared_address(shared.mainloop.stages[stage]) + kWeightBytes + warp_token * kRowBytes;
    if constexpr (Traits::kPromotes) {
      typename Traits::MmaAccumulator tile_acc[kRowGroups][kAccumulators] = {};
      multiply_stage<Traits, Shape>(tile_acc, decoders, k_tiles.first + k_tile, w, warp_channel, x);
      const float* scales = shared.mainloop.scales[stage];
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        add_scaled(acc[group], tile_acc[group], scales + warp_channel + group * kWarpRows,
                   scales + Shape::kChannels + warp_token);
      }
    } else {
      multiply_stage<Traits, Shape>(acc, decoders, k_tiles.first + k_tile, w, warp_channel, x);
    }
  }

  __syncthreads();
  if (p.split_k == 1) shared.epilogue.operands.fetch(product, tile, threadIdx.x, Shape::kThreads);
  const AccumulatorTile<Accumulator> staged(shared.epilogue.acc, tile);
#pragma unroll
  for (int group = 0; group < kRowGroups; ++group) {
    if constexpr (Traits::kScheme != Scheme::w8a8) decoders[group].restore(acc[group]);
    staged.put(acc[group], warp_token, warp_channel + group * kWarpRows);
  }
  __syncthreads();
  const QuadShare::Team team{static_cast<int>(threadIdx.x), Shape::kThreads};
  const auto load = [&](int token, int channel) { return staged.quad(token, channel); };
  if (p.split_k == 1)
    return TileWriter(product, tile, shared.epilogue.operands, team)
        .template write<Accumulator, 1, 1>(1, [&](int) { return load; });
  const QuadShare share(product, tile, team);
  for (int token = share.first_token; token < share.tokens; token += share.token_step)
    Shape::template part<Accumulator>(p, blockIdx.x, token, share.channel) =
        load(token, share.channel);
}

template <class Traits, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1) mma_tiles(const __grid_constant__ Params p) {
  multiply_tile<Traits, Shape, false>(
      p, p.product, p.scheduler.work(Shape::kTokens, Shape::kChannels, blockIdx.x));
}

template <class Traits, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    grouped_mma_tiles(const __grid_constant__ Params p) {
  extern __shared__ __align__(kRowBytes) uint8_t bytes[];
  Matmul& product = *reinterpret_cast<Matmul*>(bytes + sizeof(SharedStorage<Traits, Shape, true>));
  const GroupWork work =
      start_group(p.product, p.scheduler, Shape::kTokens, Shape::kChannels, product);
  if (work.rows() > 0) multiply_tile<Traits, Shape, true>(p, product, work);
}

inline constexpr int kReductionThreads = 256;

/// One CTA for each tile.
template <class Accumulator, class Shape>
__global__ void __launch_bounds__(kReductionThreads)
    reduce_split_k(const __grid_constant__ Params p) {
  __shared__ EpilogueOperands<Shape::kTokens, Shape::kChannels> operands;
  const Tile tile = p.scheduler.tile(Shape::kTokens, Shape::kChannels, blockIdx.x);
  operands.fetch(p.product, tile, threadIdx.x, kReductionThreads);
  __syncthreads();
  const auto part_of = [&](int split) {
    return [&, split](int token, int channel) {
      return Shape::template part<Accumulator>(p, int64_t{blockIdx.x} * p.split_k + split, token,
                                               channel);
    };
  };
  const TileWriter writer(p.product, tile, operands,
                          {static_cast<int>(threadIdx.x), kReductionThreads});
  writer.template write<Accumulator, 1, 4>(p.split_k, part_of);
}

template <class Traits, class Shape, bool IsGrouped>
void launch_tiles(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                  const Queue& queue) {
  constexpr int kBytes =
      sizeof(SharedStorage<Traits, Shape, IsGrouped>) + (IsGrouped ? sizeof(Matmul) : 0);
  static_assert(kBytes <= kSm80SharedBytes);
  const TileScheduler scheduler =
      IsGrouped ? schedule_groups(product, config) : TileScheduler(product, config);
  const Params params{product, scheduler, config.split_k, scratch};
  const Grid grid{scheduler.ctas(), Shape::kThreads, kBytes, 1, /*uses_pdl=*/false};
  if constexpr (IsGrouped) {
    launch<grouped_mma_tiles<Traits, Shape>>(grid, params, queue);
  } else {
    launch<mma_tiles<Traits, Shape>>(grid, params, queue);
    if (config.split_k == 1) return;
    launch<reduce_split_k<typename Traits::Accumulator, Shape>>(
        {.blocks = scheduler.tiles(), .threads = kReductionThreads, .uses_pdl = false}, params,
        queue);
  }
}

template <Scheme S, bool IsGrouped>
void launch_mma(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                const Queue& queue) {
  const auto launch_for = [&]<class Element>(Element) {
    visit_traits<S, Element>(product, [&]<class Traits>(Traits) {
      visit_size<16, 64, 128>(config.tokens, [&](auto tokens) {
        launch_tiles<Traits, TileShape<tokens.value>, IsGrouped>(product, config, scratch, queue);
      });
    });
  };
  if constexpr (S == Scheme::w8a8) {
    launch_for(Int8{});
  } else {
    visit_element<S>(product, launch_for);
  }
}

template <Scheme S>
bool accepts(const Matmul& product, const Target& /*target*/) {
  return !product.is_empty() && scheme_accepts(S, product) &&
         (S != Scheme::w8a8 || product.w.is<Int8>());
}

/// The table's row for one scheme.
template <Scheme S>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_scheme<S>(name, purpose);
  kernel.needs = {{}, kSm80SharedBytes};
  kernel.accepts = accepts<S>;
  // For fewer tokens, packing a GGUF weight in each call does not pay. Hopper expands it instead.
  kernel.suits = [](const Matmul& product, const Target& target) {
    return S != Scheme::gguf || product.weight_is_packed ||
           ((product.m > 32 || target.batch_invariant) && !target.features.has(Feature::wgmma));
  };
  kernel.choose = choose;
  kernel.candidates = candidates;
  kernel.pass_tokens = pass_tokens;
  kernel.scratch_bytes = scratch_bytes;
  kernel.launch = launch_mma<S, false>;
  return kernel;
}

template <Scheme S>
constexpr MatmulKernel describe_grouped(const char* name) {
  MatmulKernel kernel = describe_scheme<S>(name, "the mma.sync kernel, for each group's tokens");
  kernel.needs = {{}, kSm80SharedBytes};
  kernel.accepts = accepts<S>;
  kernel.choose = choose_grouped;
  kernel.launch = launch_mma<S, true>;
  return kernel;
}

}  // namespace tightbit::cuda::mma
