// The product on any GPU from sm_80 on: `cp.async` into a ring of stages, and `mma.sync`.
//
// Channels take the 16-row side of the instruction and tokens the side that steps by 8, so the same
// loop serves one token or thousands. A stage is one depth block: [channels x 128 bytes] of the
// weight, one or two [tokens x 128 bytes] of x, and later its block scales. When there are too few
// tiles to fill the GPU, K is split, and a second kernel adds the parts in order.
#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/mma/mma_config.h"
#include "cuda/ptx/mma.cuh"

namespace tightbit::cuda::mma {

inline constexpr int kPieceBytes = 16;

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
struct Memory {
  static constexpr int kRows = Shape::kChannels + Shape::kTokens;
  static constexpr int kStageBytes =
      (Shape::kChannels + Math::kActivationBytes * Shape::kTokens) * kRowBytes;
  static constexpr int kStages = min_of(4, 96 * 1024 / kStageBytes);

  /// The sums take this over at the end, and then the terms take over the scales.
  uint8_t ring[kStages][kStageBytes];
  union {
    float scales[kStages][kRows];
    EpilogueTerms<Shape::kTokens, Shape::kChannels> terms;
  };
};

/// Starts copying [Rows x 128 bytes] from `first_byte` on, with zeros outside the operand.
template <int Rows, int Threads>
TB_DEVICE void copy_tile(SharedAddress to, const Operand& operand, int first_row, int64_t rows,
                         int first_byte, int row_bytes) {
  constexpr int kRowPieces = kRowBytes / kPieceBytes;
  const int piece = threadIdx.x % kRowPieces;
  const int byte = first_byte + piece * kPieceBytes;
  const int valid_bytes = clamped(row_bytes - byte, 0, kPieceBytes);
#pragma unroll
  for (int first = 0; first < Rows; first += Threads / kRowPieces) {
    const int row = first + threadIdx.x / kRowPieces;
    const bool inside = first_row + row < rows && valid_bytes > 0;
    ptx::copy_async(to + swizzled(row, piece),
                    operand.data + (inside ? (first_row + row) * operand.stride + byte : 0),
                    inside ? valid_bytes : 0);
  }
}

/// sums += w * x.T over one stage. `w` and `x` are the warp's first rows.
template <class Math, class Shape, int RowGroups, int Sums>
TB_DEVICE void multiply_stage(typename Math::Partial (&sums)[RowGroups][Sums], int format,
                              const WeightDecoder (&decoders)[RowGroups], SharedAddress w,
                              SharedAddress x) {
  using Element = typename Math::Element;
  using Four = typename Math::Partial[4];
  const int lane = lane_index();
#pragma unroll 1
  for (int part = 0; part < Math::kActivationBytes; ++part, x += Shape::kTokens * kRowBytes) {
    uint32_t weights[RowGroups][kSteps][4];
#pragma unroll
    for (int group = 0; group < RowGroups; ++group) {
      const SharedAddress rows = w + group * kWarpRows * kRowBytes;
      if constexpr (Math::kDecodesWeight) {
        decoders[group].template decode<Element, kRowBytes>(format, rows, part, weights[group]);
      } else {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          ptx::load_matrices(weights[group][step],
                             rows + swizzled(lane % 16, 2 * step + lane / 16));
        }
      }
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
__global__ void __launch_bounds__(Shape::kThreads) mma_tiles(const __grid_constant__ Params p) {
  using Layout = Memory<Math, Shape>;
  using Total = typename Math::Total;
  constexpr int kStages = Layout::kStages;
  constexpr int kRowGroups = Shape::kWarpChannels / kWarpRows;
  constexpr int kSums = Shape::kWarpTokens / 2;
  constexpr int kWeightBytes = Shape::kChannels * kRowBytes;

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
      const SharedAddress w = ptx::shared_address(memory.ring[stage]);
      copy_tile<Shape::kChannels, Shape::kThreads>(w, product.w, tile.first_channel, product.n,
                                                   first, product.k);
#pragma unroll
      for (int part = 0; part < Math::kActivationBytes; ++part) {
        copy_tile<Shape::kTokens, Shape::kThreads>(
            w + kWeightBytes + part * Shape::kTokens * kRowBytes, product.x, tile.first_token,
            product.m, first * Math::kActivationBytes + part * kRowBytes,
            product.k * Math::kActivationBytes);
      }
      if constexpr (Math::kInBlocks) {
        scale_loader.start_copies(product, depth.first + block, memory.scales[stage]);
      }
    }
    ptx::close_copy_group();
  };
  for (int block = 0; block < kStages - 1; ++block) start_stage(block);
  if constexpr (Math::kInBlocks) {
    for (float* scales : memory.scales) scale_loader.fill_absent(scales);
  }
  WeightDecoder decoders[kRowGroups];
  if constexpr (Math::kDecodesWeight) {
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      decoders[group] = {product, tile.first_channel + warp_channel + group * kWarpRows};
    }
  }

  Total totals[kRowGroups][kSums] = {};
  for (int block = 0; block < depth.count; ++block) {
    ptx::wait_for_copy_groups<kStages - 2>();
    __syncthreads();  // This stage has landed, and every warp is done with the one before.
    start_stage(block + kStages - 1);

    const int stage = block % kStages;
    const SharedAddress w = ptx::shared_address(memory.ring[stage]) + warp_channel * kRowBytes;
    const SharedAddress x =
        ptx::shared_address(memory.ring[stage]) + kWeightBytes + warp_token * kRowBytes;
    if constexpr (Math::kInBlocks) {
      typename Math::Partial partials[kRowGroups][kSums] = {};
      multiply_stage<Math, Shape>(partials, product.w.format, decoders, w, x);
      const float* scales = memory.scales[stage];
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        add_scaled(totals[group], partials[group], scales + warp_channel + group * kWarpRows,
                   scales + Shape::kChannels + warp_token);
      }
    } else {
      multiply_stage<Math, Shape>(totals, product.w.format, decoders, w, x);
    }
  }

  __syncthreads();
  if (p.splits == 1) memory.terms.fetch(product, tile, threadIdx.x, Shape::kThreads);
  const SumTile<Total> sums(memory.ring, tile);
#pragma unroll
  for (int group = 0; group < kRowGroups; ++group) {
    sums.put(totals[group], warp_token, warp_channel + group * kWarpRows);
  }
  __syncthreads();
  for_each_quad(product, tile, threadIdx.x, Shape::kThreads, [&](int token, int channel) {
    const Quad<Total> quad = sums.quad(token, channel);
    if (p.splits == 1) {
      quad.finish(product, tile, memory.terms, token, channel);
    } else {
      Shape::template part<Total>(p, blockIdx.x, token, channel) = quad;
    }
  });
}

inline constexpr int kAddingThreads = 256;

/// One thread block for each tile.
template <class Total, class Shape>
__global__ void __launch_bounds__(kAddingThreads) add_parts(const __grid_constant__ Params p) {
  __shared__ EpilogueTerms<Shape::kTokens, Shape::kChannels> terms;
  const Tile tile = Shape::at(p.product, blockIdx.x);
  terms.fetch(p.product, tile, threadIdx.x, kAddingThreads);
  __syncthreads();
  for_each_quad(p.product, tile, threadIdx.x, kAddingThreads, [&](int token, int channel) {
    const int64_t first = int64_t{blockIdx.x} * p.splits;
    Quad<Total> quad = Shape::template part<Total>(p, first, token, channel);
#pragma unroll 4
    for (int split = 1; split < p.splits; ++split) {
      quad.add(Shape::template part<Total>(p, first + split, token, channel));
    }
    quad.finish(p.product, tile, terms, token, channel);
  });
}

template <class Element>
void launch_mma(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                const Queue& queue) {
  const Params params{product, config.splits, scratch};
  const int64_t tiles = tile_count(product, config);
  visit_arithmetic<Element>(product, [&]<class Math>(Math) {
    visit_size<16, 64, 128>(config.tokens, [&](auto tokens) {
      using Shape = TileShape<tokens.value>;
      using Layout = Memory<Math, Shape>;
      static_assert(sizeof(Layout) <= kSm80SharedBytes);
      static_assert(SumTile<float>::bytes(Shape::kTokens, Shape::kChannels) <=
                    sizeof(Layout::ring));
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

}  // namespace tightbit::cuda::mma
