// Hopper, many tokens, 16-bit activations by 8-bit weights. Only the rows' operand of `wgmma` can
// come from registers, where the weight is decoded, so channels are the rows of a tile and tokens
// its columns. While one warpgroup decodes, the other has the tensor cores.
#include <array>

#include "cuda/hopper/prefill.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"

namespace tightbit::cuda {
namespace {

using namespace prefill;

/// Sums that go in blocks need a second set of registers, which limits their tile.
constexpr int kMaxTokensInBlocks = 128;

template <class Math, int Tokens>
struct Main16Bit {
  using Shape = TileShape<false, Tokens, WeightDecoder::kDepth>;
  using Element = typename Math::Element;
  static constexpr int kSlabTokens = 64;
  static constexpr int kSums = Tokens / 2;

  TB_DEVICE static void run(Summer<Shape>& summer, const Tile& tile) {
    const WeightDecoder decoder(summer.params.product,
                                tile.first_channel + summer.warp * kWarpRows);
    float values[kSums] = {};
    if constexpr (Math::kInBlocks) {
      sum_in_blocks(summer, tile, decoder, values);
    } else {
      sum(summer, decoder, summer.params.depth, values);
    }
    summer.finish(values);
    if (summer.params.has_out_map) {
      store_slabs(summer, tile, values);
    } else {
      summer.store_directly(values, tile);
    }
  }

 private:
  /// Adds the next `stages` stages to the sums.
  TB_DEVICE static void sum(Summer<Shape>& summer, const WeightDecoder& decoder, int stages,
                            float (&sums)[kSums]) {
#pragma unroll 1
    for (int step = 0; step < stages; ++step) {
      const int stage = summer.acquire();
      uint32_t weights[kSteps][4];
      decoder.decode<Element, Shape::kRowOperandBytes>(
          summer.params.product.w.format, summer.rows(stage, summer.warp * kWarpRows), 0, weights);
      start_product<Element>(sums, weights, summer.columns(stage, 0), /*accumulate=*/true);
      await_products(sums);
      summer.release(stage);
    }
  }

  TB_DEVICE static void sum_in_blocks(Summer<Shape>& summer, const Tile& tile,
                                      const WeightDecoder& decoder, float (&totals)[kSums]) {
    constexpr int kBlockStages = kDepthBlock / Shape::kRowOperandBytes;
    const Matmul& product = summer.params.product;
    const ScaleTable& table = product.w.block_scale;
    const float* first_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_scales[half] =
          first_block_scale(table, tile.first_channel + summer.place(2 * half).y, product.n);
    }

    for (int step = 0; step < summer.params.depth; step += kBlockStages) {
      const int64_t offset = block_scale_offset(table, step / kBlockStages);
      const float scales[2] = {first_scales[0][offset], first_scales[1][offset]};
      float partials[kSums] = {};
      sum(summer, decoder, min_of(kBlockStages, summer.params.depth - step), partials);
#pragma unroll
      for (int i = 0; i < kSums; ++i) totals[i] = fmaf(partials[i], scales[i / 2 % 2], totals[i]);
    }
  }

  /// A warpgroup shares its slabs: 64 tokens by its 64 channels, transposed on the way in.
  TB_DEVICE static void store_slabs(Summer<Shape>& summer, const Tile& tile,
                                    const float (&values)[kSums]) {
    constexpr int kSlabBytes = kSlabTokens * kRowBytes;
    static_assert(2 * (kRows / kGroupRows) * kSlabBytes == kSlabMemory &&
                  kGroupRows == kSlabColumns);
    const int group = summer.warp / kGroupWarps;
    const bool is_leader = threadIdx.x % kGroupThreads == 0;
    const int lane = lane_index();
    const int lane_token = lane / 16 * 8 + lane % 8;
    const int lane_piece = summer.warp % kGroupWarps * 2 + lane / 8 % 2;
#pragma unroll
    for (int first = 0; first < Tokens; first += kSlabTokens) {
      const SharedAddress slab = ptx::shared_address(summer.memory.slabs) +
                                 (2 * group + summer.slabs_written++ % 2) * kSlabBytes;
      if (is_leader) ptx::wait_for_store_sources<1>();
      ptx::sync_group(1 + group, kGroupThreads);
#pragma unroll
      for (int token = 0; token < kSlabTokens; token += 16) {
        uint32_t words[4];
        narrow_matrices(values, (first + token) / 2, summer.params.product.out.dtype, words);
        ptx::store_matrices<true>(slab + swizzled(token + lane_token, lane_piece), words);
      }
      ptx::publish_to_copy_engine();
      ptx::sync_group(1 + group, kGroupThreads);
      if (is_leader) {
        ptx::store_box(summer.params.out,
                       {2 * (tile.first_channel + group * kGroupRows), tile.first_token + first},
                       slab);
      }
    }
  }
};

Tiling tiling_for(const Matmul& product) {
  static constexpr std::array kTokens{256, kMaxTokensInBlocks};
  return {.tokens_are_rows = false,
          .columns = std::span(kTokens).subspan(product.has_block_scales() ? 1 : 0)};
}

bool accepts(const Matmul& product, const Target& target) {
  constexpr int kMaxDecodeTokens = 64;
  return target.level == kHopper && product.m > kMaxDecodeTokens && is_16bit_pair(product) &&
         !product.x.block_scale.present();
}

void launch_16bit(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                  const Queue& queue) {
  visit_16bit(product, [&]<class Element>(Element) {
    if (product.has_block_scales()) {
      return launch_prefill<Main16Bit<Arithmetic<Element, true>, kMaxTokensInBlocks>>(
          product, config, queue);
    }
    visit_size<256, kMaxTokensInBlocks>(config.tokens, [&](auto tokens) {
      launch_prefill<Main16Bit<Arithmetic<Element, false>, tokens.value>>(product, config, queue);
    });
  });
}

}  // namespace

constinit const MatmulKernel kHopperPrefill16Bit{
    .name = "hopper_prefill_16bit",
    .purpose = "decodes the weight in registers for the 16-bit tensor cores, on a persistent grid",
    .row_alignment = kTensorMapAlignment,
    .widen_activations_to = DType::float16,
    .accepts = accepts,
    .choose = [](const Matmul& product,
                 const Target& target) { return tiling_for(product).choose(product, target); },
    .candidates = [](const Matmul& product,
                     const Target&) { return tiling_for(product).candidates(); },
    .launch = launch_16bit,
};

}  // namespace tightbit::cuda
