// Hopper, many tokens, by a weight that is decoded in registers. Only the rows' operand of `wgmma`
// can come from there, so channels are the rows of a tile and tokens its columns.
#pragma once

#include <array>

#include "cuda/hopper/prefill.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"
#include "cuda/weights/decoders.cuh"
#include "cuda/weights/quads.cuh"

namespace tightbit::cuda::prefill {

/// Sums that go in blocks need a second set of registers, so they take this many tokens at a time.
inline constexpr int kMaxTokensInBlocks = 128;

template <class Math, int Tokens>
struct MainDecoding {
  using Shape = TileShape<Math::kSource, Tokens>;
  using Element = typename Math::Element;
  using Decoder = DecoderOf<Math, Shape::kDepth>;
  static constexpr int kSums = Tokens / 2;

  TB_DEVICE static void run(Summer<Shape>& summer, const Tile& tile) {
    const WarpPlace place{tile.first_channel, kRows, summer.warp * kWarpRows, 0};
    float values[kSums] = {};
    if constexpr (Math::kSource == Source::quads) {
      const QuadDecoder decoder(summer.params.product, place, summer.memory.tables);
      decoder.visit<(Tokens > kMaxTokensInBlocks ? 1 : 2)>(
          [&](auto variant) { sum_quads(summer, decoder, variant, values); });
      decoder.restore(values, place);
    } else {
      Decoder decoder(summer.params.product, place);
      if constexpr (Math::kInBlocks) {
        sum_in_blocks(summer, tile, decoder, values);
      } else {
        sum(summer, decoder, summer.params.depth, values);
      }
      decoder.restore(values);
    }
    summer.write(tile, values);
  }

 private:
  /// Adds the next `stages` stages to the sums. Each is decoded while the tensor cores have the
  /// last.
  TB_DEVICE static void sum(Summer<Shape>& summer, Decoder& decoder, int stages,
                            float (&sums)[kSums]) {
    int previous = 0;
    const auto add_stage = [&](int step) {
      const int stage = summer.acquire();
      uint32_t weights[kSteps][4];
      decoder.visit(
          [&](auto variant) { decoder.decode(variant, summer.rows(stage), 0, step + 1, weights); });
      start_product<Element>(sums, weights, summer.columns(stage, 0), /*accumulate=*/true);
      ptx::wait_for_batches<1>();
      if (step > 0) summer.release(previous);
      previous = stage;
    };
    // Two at a time, so that each has registers of its own.
#pragma unroll 1
    for (int step = 0; step < stages; step += 2) {
      add_stage(step);
      add_stage(step + 1);
    }
    await_products(sums);
    summer.release(previous);
  }

  TB_DEVICE static void sum_in_blocks(Summer<Shape>& summer, const Tile& tile, Decoder& decoder,
                                      float (&totals)[kSums]) {
    constexpr int kBlockStages = kDepthBlock / Shape::kDepth;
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
      sum(summer, decoder, kBlockStages, partials);
#pragma unroll
      for (int i = 0; i < kSums; ++i) totals[i] = fmaf(partials[i], scales[i / 2 % 2], totals[i]);
    }
  }

  /// A stage is one depth block here, after which the short FP8 sums are promoted. They go by parts
  /// of 64 tokens, in two sets of registers, so that one is added up while the tensor cores have
  /// the next. Shared memory is slow to answer meanwhile, so a stage's codes are loaded early.
  template <class Variant>
  TB_DEVICE static void sum_quads(Summer<Shape>& summer, const QuadDecoder& decoder,
                                  Variant variant, float (&totals)[kSums]) {
    constexpr int kPartTokens = 64;
    constexpr int kPartSums = kPartTokens / 2;
    constexpr int kParts = Tokens / kPartTokens;
    constexpr int kSlices = QuadDecoder::kSlices;
    constexpr int kOperands = kSlices * Variant::kTerms;
    QuadDecoder::Raw raw[kSlices];
    int next = summer.acquire();
    decoder.load(variant, summer.rows(next), 0, raw[0]);
    decoder.load(variant, summer.rows(next), 1, raw[1]);
#pragma unroll 1
    for (int left = summer.params.depth; left > 0; --left) {
      const int stage = next;
      QuadDecoder::Slice weights[kOperands];
      float partials[2][kPartSums];
      const auto add = [&](int part) {
        ptx::pin(partials[part % 2]);
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) totals[part * kPartSums + i] += partials[part % 2][i];
      };
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        ptx::pin(partials[part % 2]);
#pragma unroll
        for (int i = 0; i < kOperands; ++i) {
          if (part == 0) decoder.decode(variant, raw[i % kSlices], i / kSlices, weights[i]);
          if (part == 0 || i == 0) ptx::open_batch();
          add_to_batch<Element>(partials[part % 2], weights[i],
                                summer.columns(stage, part * kPartTokens), i > 0,
                                i % kSlices * QuadDecoder::kSliceSteps);
        }
        ptx::close_batch();
        if (part == 1 && left > 1) {
          next = summer.acquire();
          decoder.load(variant, summer.rows(next), 0, raw[0]);
          decoder.load(variant, summer.rows(next), 1, raw[1]);
        }
        if (part == 0) continue;
        ptx::wait_for_batches<1>();
        add(part - 1);
      }
      ptx::wait_for_batches<0>();
      summer.release(stage);
      add(kParts - 1);
    }
  }
};

inline Tiling tiling_for(const Matmul& product) {
  static constexpr std::array kTokens{256, kMaxTokensInBlocks};
  const bool has_two_terms = product.w.order.fragments == Fragments::e2m1_quads &&
                             product.w.is<Nvfp4>() && !product.may_round_weight;
  const bool is_narrow = has_two_terms || applies_to_sums(product.w.block_scale);
  return {.tokens_are_rows = false,
          .columns = std::span(kTokens).subspan(is_narrow ? 1 : 0),
          .fixed_columns = 48};
}

template <Source From>
void launch_decoding(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                     const Queue& queue) {
  visit_element<From>(product, [&]<class Element>(Element) {
    visit_arithmetic<From, Element>(product, [&]<class Math>(Math) {
      visit_size<256, kMaxTokensInBlocks>(config.tokens, [&](auto tokens) {
        if constexpr (From != Source::bytes || !Math::kInBlocks ||
                      tokens.value == kMaxTokensInBlocks) {
          launch_prefill<MainDecoding<Math, tokens.value>>(product, config, queue);
        }
      });
    });
  });
}

/// The table's row for one source.
template <Source From>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_source<From>(name, purpose);
  kernel.accepts = [](const Matmul& product, const Target& target) {
    return target.level == kHopper && product.m > kMaxDecodeTokens && is_served_by(From, product) &&
           (folds_scales(From) || !applies_to_sums(product.x.block_scale));
  };
  // Within a single wave, the decode kernel's smaller tiles and split of K do better.
  kernel.suits = [](const Matmul& product, const Target& target) {
    return ceil_div(product.m, kMaxTokensInBlocks) * ceil_div(product.n, kRows) > target.processors;
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return tiling_for(product).choose(product, target);
  };
  kernel.candidates = [](const Matmul& product, const Target&) {
    return tiling_for(product).candidates();
  };
  kernel.launch = launch_decoding<From>;
  return kernel;
}

}  // namespace tightbit::cuda::prefill
