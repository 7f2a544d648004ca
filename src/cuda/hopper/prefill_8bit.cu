// Hopper, many tokens, codes by codes. Tokens are the rows of a tile and channels its columns, so
// that a lane needs only two activation scales, and one weight scale for each 128 channels.
#include <array>

#include "cuda/hopper/block_scale_stream.cuh"
#include "cuda/hopper/prefill.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

using namespace prefill;

/// Sums that go in blocks need a second set of registers, so they take this many channels at a
/// time.
constexpr int kMaxPartChannels = 128;

template <class Math, int Channels>
struct Main8Bit {
  using Shape = TileShape<Source::direct, Channels>;
  using Element = typename Math::Element;
  static constexpr int kSlabTokens = kWarpRows;
  static constexpr int kSums = Channels / 2;

  TB_DEVICE static void run(Summer<Shape>& summer, const Tile& tile) {
    const auto store = [&](const SlabWords& words, int first) {
      store_slab(summer, words, tile.first_token, tile.first_channel + first);
    };
    typename Math::Total sums[kSums] = {};
    if constexpr (!Math::kInBlocks) {
      sum_exactly(summer, sums);
    } else if (std::is_same_v<Element, Int8> || summer.params.product.has_block_scales()) {
      sum_in_blocks<true>(summer, tile, sums);
    } else {
      sum_in_blocks<false>(summer, tile, sums);
    }
    const auto sums_of = [&](int first, float (&values)[kSlabSums]) {
      if constexpr (Math::kInBlocks) {
        copy_slab(sums, first, values);
      } else {
        remove_zero_points(summer, tile, sums, first, values);
      }
    };
    summer.write(tile, sums_of, store);
  }

 private:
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

  /// While one warpgroup adds its partial sums to its totals, the other has the tensor cores. That
  /// leaves no time to spare, so all else is done while its own instructions run.
  template <bool Scaled>
  TB_DEVICE static void sum_in_blocks(Summer<Shape>& summer, const Tile& tile,
                                      float (&totals)[kSums]) {
    constexpr int kPartChannels = min_of(Channels, kMaxPartChannels);
    constexpr int kParts = Channels / kPartChannels;
    constexpr int kPartSums = kPartChannels / 2;
    const int depth = summer.params.depth;
    BlockScaleStream<kParts> stream(summer.params, tile.first_token + summer.place(0).x,
                                    tile.first_channel, kPartChannels);
    constexpr int kRoundBlocks = Scaled ? BlockScaleStream<kParts>::kRoundBlocks : 1;
    float next_scales[2 * kParts] = {};
    if constexpr (Scaled) {
      stream.read_x(0);
      stream.read_w(0);
    }
    int next = summer.acquire();
    if constexpr (Scaled) stream.get(0, next_scales);

#pragma unroll 1
    for (int first = 0; first < depth; first += kRoundBlocks) {
#pragma unroll
      for (int index = 0; index < kRoundBlocks; ++index) {
        const int stage = next;
        const bool is_last = first + index + 1 == depth;
        float scales[2 * kParts];
        memcpy(scales, next_scales, sizeof(scales));
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          typename Math::Partial partials[kPartSums];
          start_product<Element>(partials, x_tile(summer, stage),
                                 summer.columns(stage, part * kPartChannels), /*accumulate=*/false);
          if (Scaled && part == 0 && index == 0) stream.read_x(first + kRoundBlocks);
          if (Scaled && part == 0 && index == 1) stream.read_w(first + kRoundBlocks);
          if (part == kParts - 1) {
            if (Scaled) stream.get((index + 1) % kRoundBlocks, next_scales);
            if (!is_last) next = summer.acquire();
          }
          await_products(partials);
          if (part == kParts - 1) summer.release(stage);
#pragma unroll
          for (int i = 0; i < kPartSums; ++i) {
            float& total = totals[part * kPartSums + i];
            const auto partial = static_cast<float>(partials[i]);
            total = Scaled ? fmaf(partial, scales[2 * part + i / 2 % 2], total) : total + partial;
          }
        }
        if (is_last) break;
      }
    }
  }

  /// For the slab that starts at sums[first].
  TB_DEVICE static void remove_zero_points(const Summer<Shape>& summer, const Tile& tile,
                                           const int32_t (&sums)[kSums], int first,
                                           float (&values)[kSlabSums]) {
    const Matmul& product = summer.params.product;
    if (__builtin_expect(!product.has_zero_points(), 1)) {
#pragma unroll
      for (int i = 0; i < kSlabSums; ++i) values[i] = static_cast<float>(sums[first + i]);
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
    IntegerOffset own[kSlabColumns / kWarpSize];
#pragma unroll
    for (int i = 0; i < kSlabColumns / kWarpSize; ++i) {
      const int64_t channel = tile.first_channel + 2 * first + i * kWarpSize + lane;
      own[i] = product.channel_offset(min_of(channel, product.n - 1));
    }
#pragma unroll
    for (int i = 0; i < kSlabSums; ++i) {
      const IntegerOffset& lent = own[2 * i / kWarpSize];
      const IntegerOffset channel{__shfl_sync(kAllLanes, lent.zero_point, sum_column(i, lane)),
                                  __shfl_sync(kAllLanes, lent.sum, sum_column(i, lane))};
      values[i] = product.corrected(sums[first + i], tokens[i / 2 % 2], channel);
    }
  }

  /// Each warp has slabs of its own: 16 tokens by 64 channels.
  TB_DEVICE static void store_slab(Summer<Shape>& summer, const SlabWords& words, int first_token,
                                   int first_channel) {
    constexpr int kSlabBytes = kSlabTokens * kRowBytes;
    static_assert(2 * kSummingWarps * kSlabBytes == kSlabMemory);
    const int lane = ptx::fresh_lane_index();
    const SharedAddress slab = ptx::shared_address(summer.memory.slabs) +
                               (2 * summer.warp + summer.slabs_written++ % 2) * kSlabBytes;
    if (lane == 0) ptx::wait_for_store_sources<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlabColumns / 16; ++i)
      ptx::store_matrices<false>(slab + swizzled(lane % 16, 2 * i + lane / 16), words[i]);
    ptx::publish_to_copy_engine();
    __syncwarp();
    if (lane == 0)
      ptx::store_box(summer.params.out, {2 * first_channel, first_token + summer.warp * kWarpRows},
                     slab);
  }
};

constexpr std::array kChannels{256, 128};
constexpr Tiling kTiling{.tokens_are_rows = true, .columns = kChannels};

bool accepts(const Matmul& product, const Target& target) {
  constexpr int64_t kLongestScaledSum = 1 << 22;  // For SmallDivisor.
  const int64_t scale_rows = product.w.block_scale.block_rows;
  if (product.has_block_scales() && product.k > kLongestScaledSum) return false;
  return target.level == kHopper && product.m > kMaxDecodeTokens &&
         is_served_by(Source::direct, product) &&
         (scale_rows == ScaleTable::kUndivided || scale_rows % kMaxPartChannels == 0);
}

void launch_8bit(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                 const Queue& queue) {
  visit_element<Source::direct>(product, [&]<class Element>(Element) {
    visit_arithmetic<Source::direct, Element>(product, [&]<class Math>(Math) {
      visit_size<256, 128>(config.channels, [&](auto channels) {
        launch_prefill<Main8Bit<Math, channels.value>>(product, config, queue);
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
    // The decode kernel does better with tiles for only half of the multiprocessors, or within one
    // wave where no two tiles share a weight. But it pays more for the scales of many tokens.
    .suits =
        [](const Matmul& product, const Target& target) {
          const int64_t tiles = ceil_div(product.m, kRows) * ceil_div(product.n, kChannels.back());
          const int share = product.m <= kRows ? 1 : 2;
          return (share + product.has_block_scales()) * tiles > target.processors;
        },
    .choose = [](const Matmul& product,
                 const Target& target) { return kTiling.choose(product, target); },
    .candidates = [](const Matmul&, const Target&) { return kTiling.candidates(); },
    .launch = launch_8bit,
};

}  // namespace tightbit::cuda
