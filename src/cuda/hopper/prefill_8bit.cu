// Hopper, many tokens, codes by codes. Tokens are the rows of a tile and channels its columns, so
// that a lane needs only two activation scales, and one weight scale for each 128 channels.
#include <array>

#include "cuda/hopper/prefill.cuh"
#include "cuda/hopper/prefill_scales.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

using namespace prefill;

/// `Scaled` says whether sums that go in blocks have block scales.
template <class Math, int Channels, bool Scaled>
struct Main8Bit {
  using Shape = TileShape<Source::direct, Channels, Scaled>;
  using Element = typename Math::Element;
  using Feed = ScaleFeed<Shape>;
  static constexpr int kSums = Channels / 2;

  TB_DEVICE static void run(Summer<Shape>& summer, const Tile& tile) {
    typename Math::Total sums[kSums] = {};
    if constexpr (Math::kInBlocks) {
      if constexpr (std::is_same_v<Element, Int8>) {
        sum_converted_blocks(summer, sums);
      } else {
        sum_in_blocks(summer, sums);
      }
      summer.write(tile, sums);
    } else {
      sum_exactly(summer, sums);
      summer.write_batches(tile, [&](int first, auto& values) {
        remove_zero_points(summer, tile, sums, first, values);
      });
    }
  }

 private:
  using Factors = BlockFactors<Shape::kParts>;

  TB_DEVICE static StageTile x_tile(const Summer<Shape>& summer, int stage) {
    return summer.tile_at(stage, summer.warp / kGroupWarps * kGroupRows * kRowBytes);
  }

  /// One stage's instructions are always queued behind the last's.
  TB_DEVICE static void sum_exactly(Summer<Shape>& summer, int32_t (&sums)[kSums]) {
    int previous = 0;
    for (int block = 0; block < summer.params.depth; ++block) {
      const int stage = summer.acquire();
      start_product<Element>(sums, x_tile(summer, stage), summer.columns(stage, 0),
                             /*accumulate=*/true);
      ptx::wait_for_batches<1>();
      if (block > 0) summer.release(previous);
      previous = stage;
    }
    await_products(sums);
    summer.release(previous);
  }

  /// Calls `body(factors, is_last)` for each depth block.
  template <class Body>
  TB_DEVICE static void for_each_block(Summer<Shape>& summer, const Body& body) {
    if constexpr (Scaled) {
      const auto run = [&](auto with_weight) {
        for_each_scaled_block<with_weight.value>(summer.params, summer.memory.scales,
                                                 summer.scale_round, summer.place(0).x, body);
      };
      if (summer.params.product.w.block_scale.present()) return run(std::true_type{});
      run(std::false_type{});
    } else {
#pragma unroll 1
      for (int left = summer.params.depth; left > 0; --left) body(Factors{}, left <= 1);
    }
  }

  TB_DEVICE static void sum_in_blocks(Summer<Shape>& summer, float (&totals)[kSums]) {
    int stage = summer.acquire();
    for_each_block(summer, [&](const Factors& factors, bool is_last) {
      stage = add_block(summer, stage, factors, is_last, totals);
    });
  }

  /// While one warpgroup adds its partial sums to its totals, the other has the tensor cores. That
  /// leaves no time to spare, so it waits for the next stage, which it returns, while its own
  /// instructions run.
  TB_DEVICE static int add_block(Summer<Shape>& summer, int stage, const Factors& factors,
                                 bool is_last, float (&totals)[kSums]) {
    constexpr int kParts = Shape::kParts;
    constexpr int kPartSums = kSums / kParts;
    int next = stage;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float partials[kPartSums];
      start_product<Element>(partials, x_tile(summer, stage),
                             summer.columns(stage, part * Channels / kParts),
                             /*accumulate=*/false);
      if (part == kParts - 1 && !is_last) next = summer.acquire();
      await_products(partials);
      if (part == kParts - 1) summer.release(stage);
#pragma unroll
      for (int i = 0; i < kPartSums; ++i) {
        float& total = totals[part * kPartSums + i];
        const float partial = partials[i];
        total = Scaled ? fmaf(partial, factors.of_part[part][i / 2 % 2], total) : total + partial;
      }
    }
    return next;
  }

  /// Converting integer sums takes all of the other warpgroup's turn. So a block's floats are held,
  /// and are added to the totals while the next block's instructions run.
  TB_DEVICE static void sum_converted_blocks(Summer<Shape>& summer, float (&totals)[kSums]) {
    static_assert(Scaled && Shape::kParts == 1);
    float held[kSums] = {};
    Factors of_held{};
    const auto add_held = [&] {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        totals[i] = fmaf(held[i], of_held.of_part[0][i / 2 % 2], totals[i]);
    };
    int next = summer.acquire();
    for_each_block(summer, [&](const Factors& factors, bool is_last) {
      const int stage = next;
      int32_t partials[kSums];
      start_product<Element>(partials, x_tile(summer, stage), summer.columns(stage, 0),
                             /*accumulate=*/false);
      add_held();
      ptx::pin(totals);
      if (!is_last) next = summer.acquire();
      await_products(partials);
      summer.release(stage);
      of_held = factors;
#pragma unroll
      for (int i = 0; i < kSums; ++i) held[i] = static_cast<float>(partials[i]);
      ptx::pin(held);
    });
    add_held();
  }

  /// For the batch that starts at sums[first].
  template <int Count>
  TB_DEVICE static void remove_zero_points(const Summer<Shape>& summer, const Tile& tile,
                                           const int32_t (&sums)[kSums], int first,
                                           float (&values)[Count]) {
    const Matmul& product = summer.params.product;
    if (__builtin_expect(!product.has_zero_points(), 1)) {
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = static_cast<float>(sums[first + i]);
      return;
    }
    const int lane = ptx::fresh_lane_index();
    IntegerOffset tokens[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t token = tile.first_token + summer.warp * kWarpRows + sum_row(2 * half, lane);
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
      const IntegerOffset channel{__shfl_sync(kAllLanes, lent.zero_point, sum_column(i, lane)),
                                  __shfl_sync(kAllLanes, lent.sum, sum_column(i, lane))};
      values[i] = product.corrected(sums[first + i], tokens[i / 2 % 2], channel);
    }
  }
};

/// INT8 sums go in blocks only for their scales. E5M2 is too rare to have kernels without them.
bool is_scaled(const Matmul& product) {
  return product.has_block_scales() || product.w.is<Fp8E5m2>();
}

constexpr int kFewestChannels = 64;
/// Its parts would straddle the blocks of a weight's scales.
constexpr int kUnscaledChannels = 192;
/// Wider tiles leave no registers to hold a block's converted sums.
constexpr int kMostConvertedChannels = 128;

Tiling tiling_for(const Matmul& product) {
  static constexpr std::array kChannels{256, kMostConvertedChannels, kFewestChannels,
                                        kUnscaledChannels};
  std::span<const int> channels = kChannels;
  if (is_scaled(product)) channels = channels.first(channels.size() - 1);
  if (is_scaled(product) && product.w.is<Int8>()) channels = channels.subspan(1);
  return {.tokens_are_rows = true, .columns = channels, .fixed_columns = 32};
}

bool accepts(const Matmul& product, const Target& target) {
  constexpr int64_t kLongestScaledSum = 1 << 22;  // For SmallDivisor.
  const int64_t scale_rows = product.w.block_scale.block_rows;
  if (product.has_block_scales() && product.k > kLongestScaledSum) return false;
  return target.level == kHopper && product.m > kMaxDecodeTokens &&
         is_served_by(Source::direct, product) &&
         (scale_rows == ScaleTable::kUndivided || scale_rows % kScaledChannels == 0);
}

void launch_8bit(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                 const Queue& queue) {
  visit_element<Source::direct>(product, [&]<class Element>(Element) {
    visit_arithmetic<Source::direct, Element>(product, [&]<class Math>(Math) {
      constexpr bool kMayScale = Math::kInBlocks;
      constexpr bool kMustScale = kMayScale && !std::is_same_v<Element, Fp8E4m3>;
      constexpr int kMostScaled = std::is_same_v<Element, Int8> ? kMostConvertedChannels : 256;
      visit_size<256, kUnscaledChannels, 128, kFewestChannels>(config.channels, [&](auto channels) {
        if constexpr (kMayScale && channels.value != kUnscaledChannels &&
                      channels.value <= kMostScaled) {
          if (is_scaled(product))
            return launch_prefill<Main8Bit<Math, channels.value, true>>(product, config, queue);
        }
        if constexpr (!kMustScale)
          launch_prefill<Main8Bit<Math, channels.value, false>>(product, config, queue);
      });
    });
  });
}

}  // namespace

constinit const MatmulKernel kHopperPrefillDirect{
    .name = "hopper_prefill_8bit",
    .purpose = "keeps the 8-bit tensor cores busy with large tiles, on a persistent grid",
    .row_alignment = kTensorMapAlignment,
    .accepts = accepts,
    // With too few tiles for the multiprocessors, the decode kernel's split of K does better. But
    // it pays more for the scales of many tokens.
    .suits =
        [](const Matmul& product, const Target& target) {
          const int64_t tiles = ceil_div(product.m, kRows) * ceil_div(product.n, kFewestChannels);
          return (product.has_block_scales() ? 4 : 3) * tiles > 2 * target.processors;
        },
    .choose = [](const Matmul& product,
                 const Target& target) { return tiling_for(product).choose(product, target); },
    .candidates = [](const Matmul& product,
                     const Target&) { return tiling_for(product).candidates(); },
    .launch = launch_8bit,
};

}  // namespace tightbit::cuda
