// The prefill mainloop for W8A8: `wgmma` reads both operands from shared memory. Tokens are the
// rows of a tile and channels its columns, so that a lane needs only two activation scales, and one
// weight scale for each 128 channels.
//
//   INT8, no block scales   one int32 accumulator through all of K, which is exact
//   FP8                     each K tile's accumulators are promoted: scaled, and added in fp32
//   INT8, block scales      the same, after a conversion to float, and one K tile late
#include "cuda/kernels.h"
#include "cuda/matmul/sm90/prefill/kernel.cuh"
#include "cuda/matmul/sm90/prefill/scale_pipeline.cuh"

namespace tightbit::cuda {
namespace {

using namespace prefill;

/// `Scaled` says whether promotion applies block scales.
template <class Traits, int Channels, bool Scaled>
struct W8A8Mainloop {
  using Shape = TileShape<Scheme::w8a8, Channels, Traits::kPromotes, Scaled>;
  using Element = typename Traits::Element;
  using ScaleLoader = ScaleProducer<Shape>;
  static constexpr int kAccumulators = Channels / 2;

  TB_DEVICE static void run(Consumer<Shape>& consumer, const WorkTile& work) {
    typename Traits::Accumulator acc[kAccumulators] = {};
    const int k_tiles = work.k_tiles.count;
    if constexpr (Traits::kPromotes) {
      if constexpr (std::is_same_v<Element, Int8>) {
        accumulate_converted(consumer, k_tiles, acc);
      } else {
        accumulate_promoted(consumer, k_tiles, acc);
      }
      if (consumer.complete(work, acc)) consumer.write(work.tile, acc);
    } else {
      if (const int high = high_k_tiles(consumer.params, work.k_tiles).count; high > 0) {
        accumulate_exactly(consumer, high, acc);
#pragma unroll
        for (int32_t& each : acc) each <<= 8;
      }
      accumulate_exactly(consumer, k_tiles, acc);
      if (!consumer.complete(work, acc)) return;
      consumer.write_batches(work.tile, [&](int first, auto& values) {
        remove_zero_points(consumer, work.tile, acc, first, values);
      });
    }
  }

 protected:
  using Factors = KTileScales<Shape::kParts>;

  TB_DEVICE static StageTile x_tile(const Consumer<Shape>& consumer, int stage) {
    return consumer.tile_at(stage, consumer.warp / kWarpgroupWarps * kWarpgroupRows * kRowBytes);
  }

  /// One stage's instructions are always queued behind the last's.
  TB_DEVICE static void accumulate_exactly(Consumer<Shape>& consumer, int k_tiles,
                                           int32_t (&acc)[kAccumulators]) {
    int previous = 0;
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int stage = consumer.acquire();
      issue_wgmmas<Element>(acc, x_tile(consumer, stage), consumer.columns(stage, 0),
                            /*accumulate=*/true);
      ptx::wgmma_wait<1>();
      if (k_tile > 0) consumer.release(previous);
      previous = stage;
    }
    wait_for_wgmmas(acc);
    consumer.release(previous);
  }

  /// Calls `body(factors, is_last)` for each K tile.
  template <class Body>
  TB_DEVICE static void for_each_k_tile(Consumer<Shape>& consumer, int k_tiles, const Body& body) {
    if constexpr (Scaled) {
      const auto run = [&](auto with_weight) {
        for_each_scaled_k_tile<with_weight.value>(consumer.params, consumer.shared.scales,
                                                  consumer.scale_state, consumer.place(0).x, body);
      };
      if (consumer.params.product.w.block_scale.present()) return run(std::true_type{});
      run(std::false_type{});
    } else {
#pragma unroll 1
      for (int left = k_tiles; left > 0; --left) body(Factors{}, left <= 1);
    }
  }

  TB_DEVICE static void accumulate_promoted(Consumer<Shape>& consumer, int k_tiles,
                                            float (&acc)[kAccumulators]) {
    int stage = consumer.acquire();
    for_each_k_tile(consumer, k_tiles, [&](const Factors& factors, bool is_last) {
      stage = add_k_tile(consumer, stage, factors, is_last, acc);
    });
  }

  /// While one warpgroup promotes its accumulators, the other has the tensor cores. That
  /// leaves no time to spare, so it waits for the next stage, which it returns, while its own
  /// instructions run.
  TB_DEVICE static int add_k_tile(Consumer<Shape>& consumer, int stage, const Factors& factors,
                                  bool is_last, float (&acc)[kAccumulators]) {
    constexpr int kParts = Shape::kParts;
    constexpr int kPartAccumulators = kAccumulators / kParts;
    int next = stage;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float tile_acc[kPartAccumulators];
      issue_wgmmas<Element>(tile_acc, x_tile(consumer, stage),
                            consumer.columns(stage, part * Channels / kParts),
                            /*accumulate=*/false);
      if (part == kParts - 1 && !is_last) next = consumer.acquire();
      wait_for_wgmmas(tile_acc);
      if (part == kParts - 1) consumer.release(stage);
#pragma unroll
      for (int i = 0; i < kPartAccumulators; ++i) {
        float& promoted = acc[part * kPartAccumulators + i];
        const float value = tile_acc[i];
        promoted =
            Scaled ? fmaf(value, factors.of_part[part][i / 2 % 2], promoted) : promoted + value;
      }
    }
    return next;
  }

  /// Converting integer accumulators takes as long as the other warpgroup's MMAs. So a K tile's
  /// floats are held, and are promoted while the next one's MMAs run.
  TB_DEVICE static void accumulate_converted(Consumer<Shape>& consumer, int k_tiles,
                                             float (&acc)[kAccumulators]) {
    static_assert(Scaled && Shape::kParts == 1);
    float held[kAccumulators] = {};
    Factors of_held{};
    const auto add_held = [&] {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i)
        acc[i] = fmaf(held[i], of_held.of_part[0][i / 2 % 2], acc[i]);
    };
    int next = consumer.acquire();
    for_each_k_tile(consumer, k_tiles, [&](const Factors& factors, bool is_last) {
      const int stage = next;
      int32_t tile_acc[kAccumulators];
      issue_wgmmas<Element>(tile_acc, x_tile(consumer, stage), consumer.columns(stage, 0),
                            /*accumulate=*/false);
      add_held();
      ptx::fence_operands(acc);
      if (!is_last) next = consumer.acquire();
      wait_for_wgmmas(tile_acc);
      consumer.release(stage);
      of_held = factors;
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) held[i] = static_cast<float>(tile_acc[i]);
      ptx::fence_operands(held);
    });
    add_held();
  }

  /// For the batch that starts at acc[first].
  template <int Count>
  TB_DEVICE static void remove_zero_points(const Consumer<Shape>& consumer, const Tile& tile,
                                           const int32_t (&acc)[kAccumulators], int first,
                                           float (&values)[Count]) {
    const Matmul& product = consumer.params.product;
    if (__builtin_expect(!product.has_zero_points(), 1)) {
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = static_cast<float>(acc[first + i]);
      return;
    }
    const int lane = ptx::fresh_lane_index();
    IntegerOffset tokens[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t token =
          tile.first_token + consumer.warp * kWarpRows + accumulator_row(2 * half, lane);
      tokens[half] = product.token_offset(min_of(token, product.m - 1));
    }
    // Each lane looks up one channel in 32, and lends it to those that need it.
    IntegerOffset own[2 * Count / kWarpSize];
#pragma unroll
    for (int i = 0; i < 2 * Count / kWarpSize; ++i) {
      const int64_t channel = tile.first_channel + 2 * first + i * kWarpSize + lane;
      own[i] = product.channel_offset(min_of(channel, product.n - 1));
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const IntegerOffset& lent = own[2 * i / kWarpSize];
      const IntegerOffset channel{
          __shfl_sync(kAllLanes, lent.zero_point, accumulator_column(i, lane)),
          __shfl_sync(kAllLanes, lent.sum, accumulator_column(i, lane))};
      values[i] = product.corrected(acc[first + i], tokens[i / 2 % 2], channel);
    }
  }
};

/// For batch invariance: the splits of K have the sums that the decode kernel's CTAs would have.
template <bool Scaled>
struct SerialFp8Mainloop
    : W8A8Mainloop<MmaTraits<Scheme::w8a8, Fp8E4m3, true>, kSerialColumns, Scaled> {
  using Base = W8A8Mainloop<MmaTraits<Scheme::w8a8, Fp8E4m3, true>, kSerialColumns, Scaled>;

  TB_DEVICE static void run(Consumer<typename Base::Shape>& consumer, const WorkTile& work) {
    const TileScheduler& scheduler = consumer.params.scheduler;
    float total[Base::kAccumulators] = {};
    float acc[Base::kAccumulators] = {};
    int split = 0;
    int left = scheduler.k_tiles_of(0).count;
    int stage = consumer.acquire();
    Base::for_each_k_tile(consumer, work.k_tiles.count,
                          [&](const typename Base::Factors& factors, bool is_last) {
                            stage = Base::add_k_tile(consumer, stage, factors, is_last, acc);
                            if (__builtin_expect(--left > 0, 1)) return;
                            left = scheduler.k_tiles_of(++split).count;
#pragma unroll
                            for (int i = 0; i < Base::kAccumulators; ++i) {
                              total[i] += acc[i];
                              acc[i] = 0.0F;
                            }
                          });
    consumer.write(work.tile, total);
  }
};

void launch_w8a8(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                 const Queue& queue) {
  if (config.split_k > 1) {
    if (loads_block_scales(Scheme::w8a8, product))
      return launch_prefill<SerialFp8Mainloop<true>>(product, config, scratch, queue);
    return launch_prefill<SerialFp8Mainloop<false>>(product, config, scratch, queue);
  }
  visit_element<Scheme::w8a8>(product, [&]<class Element>(Element) {
    visit_traits<Scheme::w8a8, Element>(product, [&]<class Traits>(Traits) {
      constexpr bool kMayScale = Traits::kPromotes;
      constexpr bool kMustScale = kMayScale && !std::is_same_v<Element, Fp8E4m3>;
      constexpr int kMostScaled = std::is_same_v<Element, Int8> ? kMostConvertedChannels : 256;
      visit_size<256, kUnscaledChannels, 128, kFewestChannels>(config.channels, [&](auto channels) {
        if constexpr (kMayScale && channels.value != kUnscaledChannels &&
                      channels.value <= kMostScaled) {
          if (loads_block_scales(Scheme::w8a8, product))
            return launch_prefill<W8A8Mainloop<Traits, channels.value, true>>(product, config,
                                                                              scratch, queue);
        }
        if constexpr (!kMustScale)
          launch_prefill<W8A8Mainloop<Traits, channels.value, false>>(product, config, scratch,
                                                                      queue);
      });
    });
  });
}

}  // namespace

void prefill::launch_with_high_limbs(const Matmul& product, const MatmulConfig& config,
                                     std::byte* scratch, const Queue& queue,
                                     const HighLimbs& high) {
  visit_size<256, kUnscaledChannels, 128, kFewestChannels>(config.channels, [&](auto channels) {
    using Mainloop = W8A8Mainloop<MmaTraits<Scheme::w8a8, Int8, false>, channels.value, false>;
    launch_prefill<Mainloop>(product, config, scratch, queue, high);
  });
}

constinit const MatmulKernel kHopperPrefillW8A8 = [] {
  MatmulKernel kernel = describe_prefill<Scheme::w8a8>(
      "hopper_prefill_w8a8",
      "keeps the 8-bit tensor cores busy with large tiles, on a persistent grid");
  kernel.launch = launch_w8a8;
  return kernel;
}();

}  // namespace tightbit::cuda
