// The prefill mainloop for a weight that is decoded in registers: every scheme but W8A8. Only
// `wgmma`'s A operand can come from registers, so channels are the rows of a tile and tokens its
// columns. Each consumer warp decodes its 16 channels of the next stage while the tensor cores have
// the last.
#pragma once

#include <array>

#include "cuda/kernels.h"
#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/prefill/kernel.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::prefill {

/// Promotion needs a second set of accumulators, so it takes this many tokens at a time.
inline constexpr int kMaxPromotedTokens = 128;

template <class Traits, int Tokens>
struct MixedInputMainloop {
  using Shape = TileShape<Traits::kScheme, Tokens>;
  using Element = typename Traits::Element;
  using Decoder = DecoderOf<Traits, Shape::kStageK>;
  static constexpr int kAccumulators = Tokens / 2;

  TB_DEVICE static void run(Consumer<Shape>& consumer, const Tile& tile) {
    const WarpPlace place{tile.first_channel, kRows, consumer.warp * kWarpRows, 0};
    float values[kAccumulators] = {};
    if constexpr (Traits::kScheme == Scheme::w4a8) {
      const W4A8Decoder decoder(consumer.params.product, place, consumer.shared.tables);
      decoder.visit<(Tokens > kMaxPromotedTokens ? 1 : 2)>(
          [&](auto variant) { accumulate_w4a8(consumer, decoder, variant, values); });
      decoder.restore(values, place);
    } else {
      Decoder decoder(consumer.params.product, place);
      if constexpr (Traits::kPromotes) {
        accumulate_promoted(consumer, tile, decoder, values);
      } else {
        accumulate(consumer, decoder, consumer.params.k_steps, values);
      }
      decoder.restore(values);
    }
    consumer.write(tile, values);
  }

 private:
  /// Adds the next `stages` stages to the accumulators. Each is decoded while the tensor cores have
  /// the last.
  TB_DEVICE static void accumulate(Consumer<Shape>& consumer, Decoder& decoder, int stages,
                                   float (&acc)[kAccumulators]) {
    int previous = 0;
    const auto add_stage = [&](int step) {
      const int stage = consumer.acquire();
      uint32_t weights[kSteps][4];
      decoder.visit([&](auto variant) {
        decoder.decode(variant, consumer.rows(stage), 0, step + 1, weights);
      });
      issue_wgmmas<Element>(acc, weights, consumer.columns(stage, 0), /*accumulate=*/true);
      ptx::wgmma_wait<1>();
      if (step > 0) consumer.release(previous);
      previous = stage;
    };
    // Two at a time, so that each has registers of its own.
#pragma unroll 1
    for (int step = 0; step < stages; step += 2) {
      add_stage(step);
      add_stage(step + 1);
    }
    wait_for_wgmmas(acc);
    consumer.release(previous);
  }

  TB_DEVICE static void accumulate_promoted(Consumer<Shape>& consumer, const Tile& tile,
                                            Decoder& decoder, float (&acc)[kAccumulators]) {
    constexpr int kKTileStages = kTileK / Shape::kStageK;
    const Matmul& product = consumer.params.product;
    const ScaleTable& table = product.w.block_scale;
    const float* first_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_scales[half] =
          first_block_scale(table, tile.first_channel + consumer.place(2 * half).y, product.n);
    }

    for (int step = 0; step < consumer.params.k_steps; step += kKTileStages) {
      const int64_t offset = block_scale_offset(table, step / kKTileStages);
      const float scales[2] = {first_scales[0][offset], first_scales[1][offset]};
      float tile_acc[kAccumulators] = {};
      accumulate(consumer, decoder, kKTileStages, tile_acc);
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] = fmaf(tile_acc[i], scales[i / 2 % 2], acc[i]);
    }
  }

  /// A stage is one K tile here, after which the short FP8 accumulators are promoted. They go by
  /// parts of 64 tokens, in two sets of registers, so that one is added up while the tensor cores
  /// have the next. Shared memory is slow to answer meanwhile, so a stage's codes are loaded early.
  template <class Variant>
  TB_DEVICE static void accumulate_w4a8(Consumer<Shape>& consumer, const W4A8Decoder& decoder,
                                        Variant variant, float (&acc)[kAccumulators]) {
    constexpr int kPartTokens = 64;
    constexpr int kPartAccumulators = kPartTokens / 2;
    constexpr int kParts = Tokens / kPartTokens;
    constexpr int kFragments = W4A8Decoder::kFragments;
    constexpr int kOperands = kFragments * Variant::kLimbs;
    W4A8Decoder::Raw raw[kFragments];
    int next = consumer.acquire();
    decoder.load(variant, consumer.rows(next), 0, raw[0]);
    decoder.load(variant, consumer.rows(next), 1, raw[1]);
#pragma unroll 1
    for (int left = consumer.params.k_steps; left > 0; --left) {
      const int stage = next;
      W4A8Decoder::Fragment weights[kOperands];
      float tile_acc[2][kPartAccumulators];
      const auto add = [&](int part) {
        ptx::fence_operands(tile_acc[part % 2]);
#pragma unroll
        for (int i = 0; i < kPartAccumulators; ++i)
          acc[part * kPartAccumulators + i] += tile_acc[part % 2][i];
      };
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        ptx::fence_operands(tile_acc[part % 2]);
#pragma unroll
        for (int i = 0; i < kOperands; ++i) {
          if (part == 0) decoder.decode(variant, raw[i % kFragments], i / kFragments, weights[i]);
          if (part == 0 || i == 0) ptx::wgmma_fence();
          append_wgmmas<Element>(tile_acc[part % 2], weights[i],
                                 consumer.columns(stage, part * kPartTokens), i > 0,
                                 i % kFragments * W4A8Decoder::kFragmentSteps);
        }
        ptx::wgmma_commit();
        if (part == 1 && left > 1) {
          next = consumer.acquire();
          decoder.load(variant, consumer.rows(next), 0, raw[0]);
          decoder.load(variant, consumer.rows(next), 1, raw[1]);
        }
        if (part == 0) continue;
        ptx::wgmma_wait<1>();
        add(part - 1);
      }
      ptx::wgmma_wait<0>();
      consumer.release(stage);
      add(kParts - 1);
    }
  }
};

inline Tiling tiling_for(const Matmul& product) {
  static constexpr std::array kTokens{256, kMaxPromotedTokens};
  const bool has_two_limbs = product.w.order.fragments == Fragments::w4a8_e2m1 &&
                             product.w.is<Nvfp4>() && !product.may_round_weight;
  const bool is_narrow = has_two_limbs || applies_to_accumulators(product.w.block_scale);
  return {.tokens_are_rows = false,
          .columns = std::span(kTokens).subspan(is_narrow ? 1 : 0),
          .fixed_columns = 48};
}

template <Scheme S>
void launch_mixed_input(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                        const Queue& queue) {
  visit_element<S>(product, [&]<class Element>(Element) {
    visit_traits<S, Element>(product, [&]<class Traits>(Traits) {
      visit_size<256, kMaxPromotedTokens>(config.tokens, [&](auto tokens) {
        if constexpr (S != Scheme::w8a16 || !Traits::kPromotes ||
                      tokens.value == kMaxPromotedTokens) {
          launch_prefill<MixedInputMainloop<Traits, tokens.value>>(product, config, queue);
        }
      });
    });
  });
}

/// The table's row for one scheme.
template <Scheme S>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_scheme<S>(name, purpose);
  kernel.needs = sm90_needs(S);
  kernel.accepts = [](const Matmul& product, const Target&) {
    return product.m > kMaxDecodeTokens && scheme_accepts(S, product) &&
           (folds_scales(S) || !applies_to_accumulators(product.x.block_scale));
  };
  // Within a single wave, the decode kernel's smaller tiles and split-K do better.
  kernel.suits = [](const Matmul& product, const Target& target) {
    return ceil_div(product.m, kMaxPromotedTokens) * ceil_div(product.n, kRows) > target.processors;
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return tiling_for(product).choose(product, target);
  };
  kernel.candidates = [](const Matmul& product, const Target&) {
    return tiling_for(product).candidates();
  };
  kernel.launch = launch_mixed_input<S>;
  return kernel;
}

}  // namespace tightbit::cuda::prefill
