// Hopper, many tokens, codes by codes. Tokens are the rows of a tile and channels its columns, so
// that a lane needs only two activation scales, and one weight scale for each 128 channels.
#include <array>

#include "cuda/hopper/prefill.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"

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
    float values[kSums];
    if constexpr (Math::kInBlocks) {
      sum_in_blocks(summer, tile, values);
    } else {
      int32_t sums[kSums] = {};
      sum_exactly(summer, sums);
      remove_zero_points(summer, tile, sums, values);
    }
    summer.finish(values);
    if (summer.params.has_out_map) {
      store_slabs(summer, tile, values);
    } else {
      summer.store_directly(values, tile);
    }
  }

 private:
  TB_DEVICE static SharedAddress x_tile(const Summer<Shape>& summer, int stage) {
    return summer.rows(stage) + summer.warp / kGroupWarps * kGroupRows * kRowBytes;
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

  /// While one warpgroup adds its partial sums to its totals, the other has the tensor cores.
  TB_DEVICE static void sum_in_blocks(Summer<Shape>& summer, const Tile& tile,
                                      float (&totals)[kSums]) {
    constexpr int kPartChannels = min_of(Channels, kMaxPartChannels);
    constexpr int kParts = Channels / kPartChannels;
    constexpr int kPartSums = kPartChannels / 2;
    const Matmul& product = summer.params.product;
    const ScaleTable& x_table = product.x.block_scale;
    const ScaleTable& w_table = product.w.block_scale;

    // The scales come straight from global memory, a block ahead: the ring leaves them no room.
    BlockScaleStream<2> x(x_table, tile.first_token + summer.place(0).x, kWarpRows / 2, product.m);
    BlockScaleStream<kParts> w(w_table, tile.first_channel, kPartChannels, product.n);
    x.read_next(x_table, true);
    w.read_next(w_table, true);

#pragma unroll
    for (float& total : totals) total = 0.0F;
    for (int block = 0; block < summer.params.depth; ++block) {
      const int stage = summer.acquire();
      float scales[2 * kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        typename Math::Partial partials[kPartSums];
        start_product<Element>(partials, x_tile(summer, stage),
                               summer.columns(stage, part * kPartChannels), /*accumulate=*/false);
        if (part == 0) {
#pragma unroll
          for (int i = 0; i < 2 * kParts; ++i) scales[i] = w.scales[i / 2] * x.scales[i % 2];
          ptx::pin(scales);
          x.read_next(x_table, block + 1 < summer.params.depth);
          w.read_next(w_table, block + 1 < summer.params.depth);
        }
        await_products(partials);
        if (part == kParts - 1) summer.release(stage);
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) {
          float& total = totals[part * kPartSums + i];
          total = fmaf(static_cast<float>(partials[i]), scales[2 * part + i / 2 % 2], total);
        }
      }
    }
  }

  TB_DEVICE static void remove_zero_points(const Summer<Shape>& summer, const Tile& tile,
                                           const int32_t (&sums)[kSums], float (&values)[kSums]) {
    const Matmul& product = summer.params.product;
    if (!product.has_zero_points()) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) values[i] = static_cast<float>(sums[i]);
      return;
    }
    IntegerOffset tokens[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t token = tile.first_token + summer.place(2 * half).x;
      tokens[half] = product.token_offset(min_of(token, product.m - 1));
    }
    // Each lane looks up one channel in 32, and lends it to those that need it.
    IntegerOffset own[Channels / kWarpSize];
#pragma unroll
    for (int i = 0; i < Channels / kWarpSize; ++i) {
      const int64_t channel = tile.first_channel + i * kWarpSize + lane_index();
      own[i] = product.channel_offset(min_of(channel, product.n - 1));
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const IntegerOffset& lent = own[2 * i / kWarpSize];
      const IntegerOffset channel{__shfl_sync(kAllLanes, lent.zero_point, sum_column(i)),
                                  __shfl_sync(kAllLanes, lent.sum, sum_column(i))};
      values[i] = product.corrected(sums[i], tokens[i / 2 % 2], channel);
    }
  }

  /// Each warp has slabs of its own: 16 tokens by 64 channels.
  TB_DEVICE static void store_slabs(Summer<Shape>& summer, const Tile& tile,
                                    const float (&values)[kSums]) {
    constexpr int kSlabBytes = kSlabTokens * kRowBytes;
    static_assert(2 * kSummingWarps * kSlabBytes == kSlabMemory);
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < Channels; first += kSlabColumns) {
      const SharedAddress slab = ptx::shared_address(summer.memory.slabs) +
                                 (2 * summer.warp + summer.slabs_written++ % 2) * kSlabBytes;
      if (lane == 0) ptx::wait_for_store_sources<1>();
      __syncwarp();
#pragma unroll
      for (int column = 0; column < kSlabColumns; column += 16) {
        uint32_t words[4];
        narrow_matrices(values, (first + column) / 2, summer.params.product.out.dtype, words);
        ptx::store_matrices<false>(slab + swizzled(lane % 16, column / 8 + lane / 16), words);
      }
      ptx::publish_to_copy_engine();
      __syncwarp();
      if (lane == 0) {
        ptx::store_box(
            summer.params.out,
            {2 * (tile.first_channel + first), tile.first_token + summer.warp * kWarpRows}, slab);
      }
    }
  }
};

constexpr std::array kChannels{256, 128, 64};
constexpr Tiling kTiling{.tokens_are_rows = true, .columns = kChannels};

bool accepts(const Matmul& product, const Target& target) {
  const int64_t scale_rows = product.w.block_scale.block_rows;
  return target.level == kHopper && product.m > kMaxDecodeTokens &&
         is_served_by(Source::direct, product) &&
         (scale_rows == ScaleTable::kUndivided || scale_rows % kMaxPartChannels == 0);
}

void launch_8bit(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                 const Queue& queue) {
  visit_element<Source::direct>(product, [&]<class Element>(Element) {
    visit_arithmetic<Source::direct, Element>(product, [&]<class Math>(Math) {
      visit_size<256, 128, 64>(config.channels, [&](auto channels) {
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
    // With tiles for only some of the multiprocessors, the decode kernel does better.
    .suits =
        [](const Matmul& product, const Target& target) {
          return 8 * ceil_div(product.m, kRows) * ceil_div(product.n, kChannels.back()) >
                 7 * target.processors;
        },
    .choose = [](const Matmul& product,
                 const Target& target) { return kTiling.choose(product, target); },
    .candidates = [](const Matmul&, const Target&) { return kTiling.candidates(); },
    .launch = launch_8bit,
};

}  // namespace tightbit::cuda
