// The product on any GPU from sm_80 on: `cp.async` into a ring of stages, and `mma.sync`.
//
// Channels take the 16-row side of the instruction and tokens the side that steps by 8, so the same
// loop serves one token or thousands. A stage is one depth block: the weight's part, one or two
// [tokens x 128 bytes] of x, and later its block scales. When there are too few tiles to fill the
// GPU, K is split, and a second kernel adds the parts in order.
#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/mma/copies.cuh"
#include "cuda/mma/mma_config.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/weights/decoders.cuh"

namespace tightbit::cuda::mma {

struct Params {
  Matmul product;
  int splits;
  /// [tile][split][token][channel], if K is split.
  void* parts;
};

/// A tile of that many tokens, and the part of it that one warp sums.
template <int Tokens>
struct TileShape {
  static constexpr int kTokens = Tokens;
  static constexpr int kChannels = channels_for(Tokens);
  static constexpr int kWarpTokens = min_of(Tokens, 64);
  static constexpr int kWarpChannels = kChannels / 4;
  static constexpr int kThreads = Tokens / kWarpTokens * 4 * kWarpSize;

  TB_DEVICE static Tile at(const Matmul& product, uint32_t index) {
    const auto token_tiles = static_cast<uint32_t>(ceil_div(product.m, Tokens));
    return {static_cast<int>(index % token_tiles) * Tokens,
            static_cast<int>(index / token_tiles) * kChannels, Tokens, kChannels};
  }

  template <class Sum>
  TB_DEVICE static Quad<Sum>& part(const Params& p, int64_t block, int token, int channel) {
    Sum* sums = static_cast<Sum*>(p.parts) + (block * Tokens + token) * kChannels + channel;
    return *reinterpret_cast<Quad<Sum>*>(sums);
  }
};

template <class Math, class Shape>
union Memory {
  static constexpr int kRows = Shape::kChannels + Shape::kTokens;
  static constexpr int kWeightBytes =
      weight_stage_bytes(Math::kSource, Shape::kChannels, kDepthBlock);
  static constexpr int kStageBytes =
      kWeightBytes + Math::kActivationBytes * Shape::kTokens * kRowBytes;
  static constexpr int kStages = clamped(96 * 1024 / kStageBytes, 2, 4);

  struct {
    uint8_t stages[kStages][kStageBytes];
    float scales[kStages][Math::kInBlocks ? kRows : 1];
  } ring;
  struct {
    uint8_t sums[SumTile<float>::bytes(Shape::kTokens, Shape::kChannels)];
    EpilogueTerms<Shape::kTokens, Shape::kChannels> terms;
  } end;
};

/// sums += w * x.T over one stage. `w` is the stage's weights, and `x` the warp's first token.
template <class Math, class Shape, int RowGroups, int Sums>
TB_DEVICE void multiply_stage(typename Math::Partial (&sums)[RowGroups][Sums],
                              DecoderOf<Math, kDepthBlock> (&decoders)[RowGroups], int block,
                              SharedAddress w, int first_row, SharedAddress x) {
  using Element = typename Math::Element;
  using Four = typename Math::Partial[4];
  const int lane = lane_index();
#pragma unroll 1
  for (int part = 0; part < Math::kActivationBytes; ++part, x += Shape::kTokens * kRowBytes) {
    uint32_t weights[RowGroups][kSteps][4];
    if constexpr (Math::kSource == Source::direct) {
#pragma unroll
      for (int i = 0; i < RowGroups * kSteps; ++i) {
        ptx::load_matrices(weights[i / kSteps][i % kSteps],
                           w + (first_row + i / kSteps * kWarpRows) * kRowBytes +
                               swizzled(lane % 16, i % kSteps * 2 + lane / 16));
      }
    } else {
      decoders[0].visit([&](auto variant) {
#pragma unroll
        for (int group = 0; group < RowGroups; ++group) {
          decoders[group].decode(variant, w, part, 2 * block + part + 1, weights[group]);
        }
      });
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int token = 0; token < Shape::kWarpTokens; token += 16) {
        uint32_t tokens[4];
        ptx::load_matrices(tokens, x + token * kRowBytes +
                                       swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
        for (int group = 0; group < RowGroups; ++group) {
          auto* fours = reinterpret_cast<Four*>(&sums[group][token / 2]);
          ptx::mma(Element{}, fours[0], weights[group][step], tokens[0], tokens[1]);
          ptx::mma(Element{}, fours[1], weights[group][step], tokens[2], tokens[3]);
        }
      }
    }
  }
}

template <class Math, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1) mma_tiles(const __grid_constant__ Params p) {
  using Layout = Memory<Math, Shape>;
  using Total = typename Math::Total;
  constexpr int kStages = Layout::kStages;
  constexpr int kRowGroups = Shape::kWarpChannels / kWarpRows;
  constexpr int kSums = Shape::kWarpTokens / 2;
  constexpr int kWeightBytes = Layout::kWeightBytes;

  extern __shared__ __align__(kRowBytes) uint8_t bytes[];
  auto& memory = *reinterpret_cast<Layout*>(bytes);
  const Matmul& product = p.product;
  const Tile tile = Shape::at(product, blockIdx.x / p.splits);
  const DepthRange depth(product.k, blockIdx.x % p.splits, p.splits);
  const int warp = threadIdx.x / kWarpSize;
  const int warp_channel = warp % 4 * Shape::kWarpChannels;
  const int warp_token = warp / 4 * Shape::kWarpTokens;

  const BlockScaleLoader<Shape::kThreads, Layout::kRows> scale_loader(product, tile);
  const auto start_stage = [&](int block) {
    if (block < depth.count) {
      const int stage = block % kStages;
      const int first = (depth.first + block) * kDepthBlock;
      const SharedAddress w = ptx::shared_address(memory.ring.stages[stage]);
      copy_weights<Math::kSource, Shape::kChannels, Shape::kThreads>(w, product, tile.first_channel,
                                                                     depth.first + block);
#pragma unroll
      for (int part = 0; part < Math::kActivationBytes; ++part) {
        copy_tile<Shape::kTokens, Shape::kThreads>(
            w + kWeightBytes + part * Shape::kTokens * kRowBytes, product.x, tile.first_token,
            product.m, first * Math::kActivationBytes + part * kRowBytes,
            product.k * Math::kActivationBytes);
      }
      if constexpr (Math::kInBlocks) {
        scale_loader.start_copies(product, depth.first + block, memory.ring.scales[stage]);
      }
    }
    ptx::close_copy_group();
  };
  for (int block = 0; block < kStages - 1; ++block) start_stage(block);
  if constexpr (Math::kInBlocks) {
    for (float* scales : memory.ring.scales) scale_loader.fill_absent(scales);
  }
  DecoderOf<Math, kDepthBlock> decoders[kRowGroups];
  if constexpr (Math::kSource != Source::direct) {
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      decoders[group] = {
          product,
          {tile.first_channel, tile.channels, warp_channel + group * kWarpRows, 2 * depth.first}};
    }
  }

  Total totals[kRowGroups][kSums] = {};
  for (int block = 0; block < depth.count; ++block) {
    ptx::wait_for_copy_groups<kStages - 2>();
    __syncthreads();  // This stage has landed, and every warp is done with the one before.
    start_stage(block + kStages - 1);

    const int stage = block % kStages;
    const SharedAddress w = ptx::shared_address(memory.ring.stages[stage]);
    const SharedAddress x =
        ptx::shared_address(memory.ring.stages[stage]) + kWeightBytes + warp_token * kRowBytes;
    if constexpr (Math::kInBlocks) {
      typename Math::Partial partials[kRowGroups][kSums] = {};
      multiply_stage<Math, Shape>(partials, decoders, depth.first + block, w, warp_channel, x);
      const float* scales = memory.ring.scales[stage];
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        add_scaled(totals[group], partials[group], scales + warp_channel + group * kWarpRows,
                   scales + Shape::kChannels + warp_token);
      }
    } else {
      multiply_stage<Math, Shape>(totals, decoders, depth.first + block, w, warp_channel, x);
    }
  }

  __syncthreads();
  if (p.splits == 1) memory.end.terms.fetch(product, tile, threadIdx.x, Shape::kThreads);
  const SumTile<Total> sums(memory.end.sums, tile);
#pragma unroll
  for (int group = 0; group < kRowGroups; ++group) {
    if constexpr (folds_scales(Math::kSource)) decoders[group].restore(totals[group]);
    sums.put(totals[group], warp_token, warp_channel + group * kWarpRows);
  }
  __syncthreads();
  const QuadShare::Team team{static_cast<int>(threadIdx.x), Shape::kThreads};
  const auto load = [&](int token, int channel) { return sums.quad(token, channel); };
  if (p.splits == 1)
    return TileWriter(product, tile, memory.end.terms, team)
        .template write<Total, 1, 1>(1, [&](int) { return load; });
  const QuadShare share(product, tile, team);
  for (int token = share.first_token; token < share.tokens; token += share.token_step)
    Shape::template part<Total>(p, blockIdx.x, token, share.channel) = load(token, share.channel);
}

inline constexpr int kAddingThreads = 256;

/// One thread block for each tile.
template <class Total, class Shape>
__global__ void __launch_bounds__(kAddingThreads) add_parts(const __grid_constant__ Params p) {
  __shared__ EpilogueTerms<Shape::kTokens, Shape::kChannels> terms;
  const Tile tile = Shape::at(p.product, blockIdx.x);
  terms.fetch(p.product, tile, threadIdx.x, kAddingThreads);
  __syncthreads();
  const auto part_of = [&](int split) {
    return [&, split](int token, int channel) {
      return Shape::template part<Total>(p, int64_t{blockIdx.x} * p.splits + split, token, channel);
    };
  };
  const TileWriter writer(p.product, tile, terms, {static_cast<int>(threadIdx.x), kAddingThreads});
  writer.template write<Total, 1, 4>(p.splits, part_of);
}

template <Source From, class Element>
void launch_mma(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                const Queue& queue) {
  const Params params{product, config.splits, scratch};
  const int64_t tiles = tile_count(product, config);
  visit_arithmetic<From, Element>(product, [&]<class Math>(Math) {
    visit_size<16, 64, 128>(config.tokens, [&](auto tokens) {
      using Shape = TileShape<tokens.value>;
      using Layout = Memory<Math, Shape>;
      static_assert(sizeof(Layout) <= kSm80SharedBytes);
      launch<mma_tiles<Math, Shape>>({.blocks = tiles * config.splits,
                                      .threads = Shape::kThreads,
                                      .shared_bytes = sizeof(Layout),
                                      .overlaps = false},
                                     params, queue);
      if (config.splits == 1) return;
      launch<add_parts<typename Math::Total, Shape>>(
          {.blocks = tiles, .threads = kAddingThreads, .overlaps = false}, params, queue);
    });
  });
}

/// The table's row for one source.
template <Source From>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_source<From>(name, purpose);
  kernel.accepts = [](const Matmul& product, const Target&) {
    return is_served_by(From, product) && (From != Source::direct || product.w.is<Int8>());
  };
  kernel.choose = choose;
  kernel.candidates = candidates;
  kernel.scratch_bytes = scratch_bytes;
  kernel.launch = [](const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                     const Queue& queue) {
    if constexpr (From == Source::direct) {
      launch_mma<From, Int8>(product, config, scratch, queue);
    } else {
      visit_element<From>(product, [&]<class Element>(Element) {
        launch_mma<From, Element>(product, config, scratch, queue);
      });
    }
  };
  return kernel;
}

}  // namespace tightbit::cuda::mma
