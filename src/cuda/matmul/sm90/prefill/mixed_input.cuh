// The prefill mainloop for a weight that is decoded in registers: every scheme but W8A8. Only
// `wgmma`'s A operand can come from registers, so channels are the rows of a tile and tokens its
// columns. Each consumer warp decodes its 16 channels of the next stage while the tensor cores have
// the last.
#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/sm90/prefill/kernel.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::prefill {

/// `Tokens` is the most that a tile has.
template <class Traits, int Tokens, bool HasAnyWidth = false>
struct MixedInputMainloop {
  using Shape = TileShape<Traits::kScheme, Tokens, Traits::kPromotes, false, HasAnyWidth>;
  using Element = typename Traits::Element;
  using Decoder =
      std::conditional_t<Shape::kHasNf4Table, W4A16Decoder<Element, Shape::kStageK, true>,
                         DecoderOf<Traits, Shape::kStageK>>;
  static constexpr int kAccumulators = Tokens / 2;

  TB_DEVICE static void run(Consumer<Shape>& consumer, const WorkTile& work) {
    const Tile& tile = work.tile;
    const WarpPlace place{tile.first_channel, kRows, consumer.warp * kWarpRows,
                          work.k_tiles.first * Shape::kKTileStages};
    float values[kAccumulators] = {};
    if constexpr (Traits::kScheme == Scheme::w4a8) {
      const W4A8Decoder decoder(consumer.params.product, place, consumer.shared.tables);
      decoder.visit<(Tokens > kMaxPromotedTokens ? 1 : 2)>(
          [&](auto variant) { accumulate_w4a8(consumer, decoder, variant, values); });
      decoder.restore(values, place);
    } else {
      Decoder decoder(consumer.params.product, place);
      if constexpr (Shape::kHasNf4Table) {
        if (consumer.params.product.w.template is<Nf4>())
          decoder.use_table(ptx::shared_address(consumer.shared.nf4_table()));
      }
      if constexpr (Traits::kPromotes) {
        accumulate_promoted(consumer, work, decoder, values);
      } else {
        accumulate(consumer, work.k_tiles, decoder, values);
      }
      decoder.restore(values);
    }
    if (consumer.complete(work, values)) consumer.write(tile, values);
  }

 protected:
  using Weights = uint32_t[kSteps][4];

  /// Waits for the next stage, which is the `step`th along K, and returns its index.
  TB_DEVICE static int decode_stage(Consumer<Shape>& consumer, Decoder& decoder, int step,
                                    Weights& weights) {
    const int stage = consumer.acquire();
    decoder.visit([&](auto variant) {
      decoder.decode(variant, decoder.load(variant, consumer.rows(stage), 0), step + 1, weights);
    });
    return stage;
  }

  TB_DEVICE static void multiply(const Consumer<Shape>& consumer, int stage, const Weights& weights,
                                 bool accumulate, float (&acc)[kAccumulators]) {
    const StageTile x = consumer.columns(stage, 0);
    if constexpr (Shape::kHasAnyWidth) {
      issue_wgmmas<Element>(acc, weights, x, accumulate, Width(consumer.width()));
    } else {
      issue_wgmmas<Element>(acc, weights, x, accumulate);
    }
  }

  /// Each stage is decoded while the tensor cores have the last. The branch on the variant stays in
  /// the loop: with a loop for each, ptxas serializes the MMAs.
  TB_DEVICE static void accumulate(Consumer<Shape>& consumer, KTileRange k_tiles, Decoder& decoder,
                                   float (&acc)[kAccumulators]) {
    int previous = -1;
    const auto add_stage = [&](int step) TB_INLINE_LAMBDA {
      Weights weights;
      const int stage = decode_stage(consumer, decoder, step, weights);
      multiply(consumer, stage, weights, /*accumulate=*/true, acc);
      ptx::wgmma_wait<1>();
      if (previous >= 0) consumer.release(previous);
      previous = stage;
    };
    ptx::fence_operands(acc);
    // Two at a time, so that each has registers of its own.
#pragma unroll 1
    for (int k_tile = k_tiles.first; k_tile < k_tiles.end(); ++k_tile) {
      add_stage(2 * k_tile);
      add_stage(2 * k_tile + 1);
    }
    wait_for_wgmmas(acc);
    consumer.release(previous);
  }

  /// The first half of the next K tile is decoded before the wait for this one's MMAs, so that only
  /// the promotion comes between them.
  TB_DEVICE static void accumulate_promoted(Consumer<Shape>& consumer, const WorkTile& work,
                                            Decoder& decoder, float (&acc)[kAccumulators]) {
    const Matmul& product = consumer.params.product;
    const ScaleTable& table = product.w.block_scale;
    const float* first_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_scales[half] =
          first_block_scale(table, work.tile.first_channel + consumer.place(2 * half).y, product.n);
    }

    Weights weights[2];
    int first = decode_stage(consumer, decoder, 0, weights[0]);
#pragma unroll 1
    for (int k_tile = work.k_tiles.first; k_tile < work.k_tiles.end(); ++k_tile) {
      const int64_t offset = block_scale_offset(table, k_tile);
      const float scales[2] = {first_scales[0][offset], first_scales[1][offset]};
      float tile_acc[kAccumulators];
      multiply(consumer, first, weights[0], /*accumulate=*/false, tile_acc);
      const int second = decode_stage(consumer, decoder, 0, weights[1]);
      multiply(consumer, second, weights[1], /*accumulate=*/true, tile_acc);
      ptx::wgmma_wait<1>();
      consumer.release(first);
      if (k_tile + 1 < work.k_tiles.end()) first = decode_stage(consumer, decoder, 0, weights[0]);
      wait_for_wgmmas(tile_acc);
      consumer.release(second);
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

/// For batch invariance: the splits of K have the sums that the decode kernel's CTAs would have.
template <class Traits>
struct SerialMixedInputMainloop : MixedInputMainloop<Traits, kSerialColumns> {
  using Base = MixedInputMainloop<Traits, kSerialColumns>;

  TB_DEVICE static void run(Consumer<typename Base::Shape>& consumer, const WorkTile& work) {
    const TileScheduler& scheduler = consumer.params.scheduler;
    typename Base::Decoder decoder(consumer.params.product,
                                   {work.tile.first_channel, kRows, consumer.warp * kWarpRows, 0});
    float total[Base::kAccumulators] = {};
#pragma unroll 1
    for (int split = 0; split < scheduler.splits(); ++split) {
      float acc[Base::kAccumulators] = {};
      Base::accumulate(consumer, scheduler.k_tiles_of(split), decoder, acc);
      decoder.restore(acc);
#pragma unroll
      for (int i = 0; i < Base::kAccumulators; ++i) total[i] += acc[i];
    }
    consumer.write(work.tile, total);
  }
};

template <Scheme S>
void launch_mixed_input(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                        const Queue& queue) {
  visit_element<S>(product, [&]<class Element>(Element) {
    const auto with_traits = [&]<class Traits>(Traits) {
      const auto run = [&](auto tokens) {
        launch_prefill<MixedInputMainloop<Traits, tokens.value>>(product, config, scratch, queue);
      };
      if constexpr (has_serial_split_k(S, Operand::kFloats, Traits::kPromotes)) {
        if (config.split_k > 1)
          return launch_prefill<SerialMixedInputMainloop<Traits>>(product, config, scratch, queue);
      }
      if constexpr (S == Scheme::w4a8) {
        visit_size<kMaxColumns, kMaxPromotedTokens>(config.tokens, run);
      } else if constexpr (Traits::kPromotes) {
        run(std::integral_constant<int, kMaxPromotedTokens>{});
      } else if (config.tokens == kMaxColumns && !product.w.is<Nf4>()) {
        // The jump to a width's MMAs costs the heavier decoders 5%, but NF4 needs its table more.
        run(std::integral_constant<int, kMaxColumns>{});
      } else {
        launch_prefill<MixedInputMainloop<Traits, kMaxColumns, true>>(product, config, scratch,
                                                                      queue);
      }
    };
    // bfloat16 has the range for the decoder to apply any block scales, which is faster.
    if constexpr (std::is_same_v<Element, BFloat16>) {
      with_traits(MmaTraits<S, Element, false>{});
    } else {
      visit_traits<S, Element>(product, with_traits);
    }
  });
}

/// The table's row for one scheme.
template <Scheme S>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_prefill<S>(name, purpose);
  kernel.launch = launch_mixed_input<S>;
  return kernel;
}

}  // namespace tightbit::cuda::prefill
