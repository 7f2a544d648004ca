// Hopper, few tokens. The time goes to reading the weight, so the aim is to have loads in flight on
// every multiprocessor from the first microsecond to the last.
//
// - Channels take the fixed 64-row side of `wgmma`, and tokens the side that steps by 8.
// - A thread block is up to four warpgroups around a ring of stages. A stage is one depth block:
//   one or two [tokens x 128 bytes] of x, then the weight's part.
// - One more warp fetches the weight and then the epilogue's terms, and another x. Starting a copy
//   takes so long that one warp could not keep up with both operands.
// - Each 64 channels have one warpgroup, or several that take the stages in turn.
// - K is split over a cluster, whose blocks add their sums in a fixed order through shared memory.
// - A block fills its ring with a packed weight while the kernel before it finishes.
#pragma once

#include "cuda/hopper/decode_config.h"
#include "cuda/hopper/operand_feed.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/weights/decoders.cuh"
#include "cuda/weights/quads.cuh"

namespace tightbit::cuda::decode {

inline constexpr int kFetchingThreads = kFetchingWarps * kWarpSize;

inline constexpr int kInverseBits = 8;

struct Params {
  OperandFeed w;
  CUtensorMap x;
  MatmulConfig config;
  int token_tiles;
  /// The warpgroups that share the same channels.
  int turns;
  /// 1 / turns, rounded up, with kInverseBits after the point.
  int inverse_turns;
  int stage_bytes;
  /// The ring's memory, which the sums take over at the end.
  int ring_bytes;
  /// Whether partial sums have scales.
  bool scaled;
  Matmul product;
};

/// Follows the ring in shared memory, and is followed by each stage's block scales.
template <int Tokens>
struct Control {
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
  EpilogueTerms<Tokens, kMaxChannels> terms;
};

template <class Math, int Tokens>
class DecodeBlock {
 public:
  using Element = typename Math::Element;
  using Total = typename Math::Total;
  static constexpr int kSums = Tokens / 2;

  TB_DEVICE DecodeBlock(const Params& params, uint8_t* memory)
      : p_(params),
        product_(params.product),
        memory_(memory),
        control_(*reinterpret_cast<Control<Tokens>*>(memory + params.ring_bytes)),
        split_(ptx::cluster_rank()),
        depth_(product_.k, split_, p_.config.splits),
        scaled_(Math::kInBlocks && p_.scaled) {
    const uint32_t index = ptx::cluster_index();
    const uint32_t channel_tile = p_.token_tiles == 1 ? index : index / p_.token_tiles;
    tile_ = {static_cast<int>(index - channel_tile * p_.token_tiles) * Tokens,
             static_cast<int>(channel_tile) * p_.config.channels, Tokens, p_.config.channels};
  }

  TB_DEVICE void run() {
    const int warp = warp_index();
    const int row_warps = tile_.channels / kWarpRows;
    const int summing_warps = p_.config.groups * kGroupWarps;

    const int row = (warp & (row_warps - 1)) * kWarpRows;
    const int turn = warp >> (__ffs(row_warps) - 1);
    if (warp == summing_warps) prepare_ring(row_warps);
    __syncthreads();

    Total totals[kSums] = {};
    if (warp < summing_warps) {
      sum(row, turn, totals);
    } else if (warp == summing_warps) {
      load_weight();
      __syncwarp();
      fetch_terms();
    } else {
      load_activations();
    }

    __syncwarp();
    __syncthreads();
    if (warp < summing_warps) sum_tile(turn).put(totals, 0, row);
    finish();
  }

 private:
  static constexpr int kTokenTileBytes = Tokens * kRowBytes;
  static constexpr int kSlices = kDepthBlock / kSliceColumns;
  static constexpr int kPartsInFlight = 3;
  static constexpr bool kAccumulates = !Math::kInBlocks;

  [[nodiscard]] TB_DEVICE SharedAddress x_tile(int stage, int part) const {
    return ptx::shared_address(memory_) + stage * p_.stage_bytes + part * kTokenTileBytes;
  }
  [[nodiscard]] TB_DEVICE SharedAddress w_tile(int stage) const {
    return x_tile(stage, Math::kActivationBytes);
  }
  [[nodiscard]] TB_DEVICE float* scales(int stage) const {
    return reinterpret_cast<float*>(&control_ + 1) + stage * (tile_.channels + Tokens);
  }
  [[nodiscard]] TB_DEVICE SumTile<Total> sum_tile(int turn) const {
    return {memory_ + turn * SumTile<Total>::bytes(Tokens, tile_.channels), tile_};
  }

  TB_DEVICE void prepare_ring(int readers) const {
    const int lane = lane_index();
    if (ptx::elect_one()) {
      p_.w.prefetch_maps();
      ptx::prefetch_map(p_.x);
    }
    if (lane < p_.config.stages) {
      control_.full[lane].init(scaled_ ? 2 + kWarpSize : 2);
      control_.empty[lane].init(readers);
    }
    ptx::publish_barriers();
  }

  /// Calls `body(block, stage)` for each of the thread block's depth blocks, once its stage is
  /// free.
  template <class Body>
  TB_DEVICE void for_each_free_stage(const Body& body) const {
    RingCursor ring;
#pragma unroll 1
    for (int block = 0; block < depth_.count; ++block, ring.advance(p_.config.stages)) {
      if (block >= p_.config.stages) control_.empty[ring.stage].wait(ring.empty_parity());
      body(depth_.first + block, ring.stage);
    }
  }

  TB_DEVICE void load_weight() const {
    if (!ptx::elect_one()) return;
    const uint64_t policy = p_.token_tiles == 1 ? ptx::evict_first() : ptx::evict_normally();
    if (!product_.weight_is_packed) ptx::wait_for_predecessor();
    for_each_free_stage([&](int block, int stage) {
      ptx::Barrier& full = control_.full[stage];
      full.arrive_expecting(p_.w.bytes());
      p_.w.load<Math::kSource, kDepthBlock>(w_tile(stage), block, tile_.first_channel, full,
                                            policy);
    });
  }

  TB_DEVICE void load_activations() const {
    BlockScaleLoader<kWarpSize, kMaxScaledChannels + Tokens> scale_loader;
    if (scaled_) {
      scale_loader = {product_, tile_};
      for (int stage = 0; stage < p_.config.stages; ++stage)
        scale_loader.fill_absent(scales(stage));
      __threadfence_block();
    }
    ptx::wait_for_predecessor();
    for_each_free_stage([&](int block, int stage) {
      ptx::Barrier& full = control_.full[stage];
      if (ptx::elect_one()) {
        full.arrive_expecting(Math::kActivationBytes * kTokenTileBytes);
#pragma unroll
        for (int part = 0; part < Math::kActivationBytes; ++part) {
          const int byte = (block * Math::kActivationBytes + part) * kRowBytes;
          ptx::load_box(x_tile(stage, part), p_.x, {byte, tile_.first_token}, full);
        }
      }
      if (scaled_) {
        scale_loader.start_copies(product_, block, scales(stage));
        full.arrive_after_copies();
      }
    });
    // The successor's first loads now queue behind our last, and keep the memory busy while we
    // finish. Any sooner, and its ring would be full by then.
    ptx::release_successor();
  }

  TB_DEVICE void fetch_terms() const {
    if (!product_.weight_is_packed) ptx::wait_for_predecessor();
    control_.terms.fetch_of_weight(product_, tile_, lane_index(), kWarpSize);
    ptx::wait_for_predecessor();
    control_.terms.fetch_rest(product_, tile_, lane_index(), kWarpSize);
  }

  /// Calls `body(block, stage)` for each of this warpgroup's depth blocks, once it has landed.
  template <class Body>
  TB_DEVICE void for_each_block(int turn, const Body& body) const {
    RingCursor ring{.stage = turn};
#pragma unroll 1
    for (int block = turn; block < depth_.count; block += p_.turns) {
      control_.full[ring.stage].wait(ring.full_parity());
      body(depth_.first + block, ring.stage);
      ring.advance(p_.config.stages, p_.turns);
    }
  }

  TB_DEVICE void release(int stage) const {
    __syncwarp();
    if (lane_index() == 0) control_.empty[stage].arrive();
  }

  TB_DEVICE void sum(int row, int turn, Total (&totals)[kSums]) const {
    const WarpPlace place{tile_.first_channel, tile_.channels, row,
                          (depth_.first + turn) * kSlices};
    // All else that these warps read comes through the ring, and they write after a barrier.
    if (!product_.weight_is_packed) ptx::wait_for_predecessor();

    if constexpr (Math::kSource == Source::direct) {
      sum_blocks(row, turn, totals, [&](int, int stage, auto& sums, const auto& started) {
        start_product<Element>(sums, w_tile(stage) + row / kGroupRows * kGroupRows * kRowBytes,
                               x_tile(stage, 0), kAccumulates);
        started();
      });
    } else if constexpr (Math::kSource == Source::quads) {
      const QuadDecoder<kDepthBlock> decoder(product_, place);

      sum_blocks(row, turn, totals, [&](int, int stage, auto& sums, const auto& started) {
        uint32_t weights[kSteps][4];
        decoder.decode(w_tile(stage), weights);
        start_product<Element>(sums, weights, x_tile(stage, 0), kAccumulates);
        started();
      });
      decoder.restore(totals);
    } else {
      DecoderOf<Math, kDepthBlock> decoder(product_, place);

      decoder.visit([&](auto variant) {
        sum_blocks(row, turn, totals, [&](int block, int stage, auto& sums, const auto& started) {
          // One slice is decoded while the tensor cores have the other.
          uint32_t weights[kSlices][kSteps][4];
          decoder.decode(variant, w_tile(stage), 0, block * kSlices + 1, weights[0]);
          start_product<Element>(sums, weights[0], x_tile(stage, 0), kAccumulates);
          started();
          decoder.decode(variant, w_tile(stage), 1, (block + p_.turns) * kSlices, weights[1]);
          start_product<Element>(sums, weights[1], x_tile(stage, 1), /*accumulate=*/true);
          if constexpr (kAccumulates) ptx::wait_for_batches<1>();
        });
      });
      decoder.restore(totals);
    }
  }

  /// `start(block, stage, sums, started)` starts the matrix instructions of one depth block, and
  /// calls `started` after their first batch. Sums that run the whole length of K are not waited
  /// for until then, when the stage before is released.
  template <class Start>
  TB_DEVICE void sum_blocks(int row, int turn, Total (&totals)[kSums], const Start& start) const {
    if constexpr (kAccumulates) {
      int previous = -1;
      for_each_block(turn, [&](int block, int stage) {
        start(block, stage, totals, [&] {
          ptx::wait_for_batches<1>();
          if (previous >= 0) release(previous);
          previous = stage;
        });
      });
      await_products(totals);
    } else {
      for_each_block(turn, [&](int block, int stage) {
        typename Math::Partial partials[kSums];
        start(block, stage, partials, [] {});
        await_products(partials);
        if (scaled_) {
          add_scaled(totals, partials, scales(stage) + row, scales(stage) + tile_.channels);
        } else {
#pragma unroll
          for (int i = 0; i < kSums; ++i) totals[i] += static_cast<float>(partials[i]);
        }
        release(stage);
      });
    }
  }

  /// Each block of the cluster finishes its share of the tile.
  TB_DEVICE void finish() const {
    const int splits = p_.config.splits;
    if (splits == 1) {
      __syncthreads();
    } else {
      ptx::sync_cluster();
    }
    const int parts = splits * p_.turns;
    const int thread = (threadIdx.x / kWarpSize * splits + split_) * kWarpSize + lane_index();
    for_each_quad(product_, tile_, thread, splits * blockDim.x, [&](int token, int channel) {
      const auto part = [&](int index) {
        const int rank = index * p_.inverse_turns >> kInverseBits;
        const SharedAddress address =
            ptx::shared_address(&sum_tile(index - rank * p_.turns).quad(token, channel));
        return __builtin_bit_cast(Quad<Total>,
                                  ptx::load_from_cluster(ptx::in_block(address, rank)));
      };
      Quad<Total> total = part(0);
#pragma unroll 1
      for (int first = 1; first < parts; first += kPartsInFlight) {
        Quad<Total> loaded[kPartsInFlight] = {};
#pragma unroll
        for (int i = 0; i < kPartsInFlight; ++i) {
          if (first + i < parts) loaded[i] = part(first + i);
        }
#pragma unroll
        for (const Quad<Total>& next : loaded) total.add(next);
      }
      total.finish(product_, tile_, control_.terms, token, channel);
    });
    if (splits > 1) ptx::meet_cluster();
  }

  const Params& p_;
  const Matmul& product_;
  uint8_t* memory_;
  Control<Tokens>& control_;
  int split_;
  DepthRange depth_;
  bool scaled_;
  Tile tile_;
};

template <class Math, int Tokens>
__global__ void __maxnreg__(registers(Math::kSource, Tokens))
    hopper_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  DecodeBlock<Math, Tokens>(params, memory).run();
}

template <class Math, int Tokens>
void launch_tiles(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  const int channels = config.channels;
  const int stage = stage_bytes(config, Math::kSource, product);
  const int turns = turns_of(config);
  const Params params{
      .w = {product.w, product.n, product.k, channels, kDepthBlock},
      .x = tensor_map(product.x, product.m, product.k, {Tokens, kRowBytes}),
      .config = config,
      .token_tiles = static_cast<int>(ceil_div(product.m, Tokens)),
      .turns = turns,
      .inverse_turns = ceil_div(1 << kInverseBits, turns),
      .stage_bytes = stage,
      .ring_bytes = max_of(config.stages * stage, turns * SumTile<float>::bytes(Tokens, channels)),
      .scaled = scales_partial_sums(product),
      .product = product,
  };
  const int scales = params.scaled ? config.stages * (channels + Tokens) : 0;
  const Grid grid{
      .blocks = thread_blocks(product, config),
      .threads = config.groups * kGroupThreads + kFetchingThreads,
      .shared_bytes =
          static_cast<int>(params.ring_bytes + sizeof(Control<Tokens>) + scales * sizeof(float)),
      .cluster = config.splits,
  };
  launch<hopper_decode<Math, Tokens>>(grid, params, queue);
}

template <class Math>
void launch_decode(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  visit_size<8, 16, 32, 64, 128>(config.tokens, [&](auto tokens) {
    if constexpr (tokens.value <= max_tokens(Math::kSource))
      launch_tiles<Math, tokens.value>(product, config, queue);
  });
}

/// The table's row for one source.
template <Source From>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_source<From>(name, purpose);
  kernel.accepts = [](const Matmul& product, const Target& target) {
    return target.level == kHopper && is_served_by(From, product);
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return choose(From, product, target);
  };
  kernel.candidates = [](const Matmul& product, const Target& target) {
    return candidates(From, product, target);
  };
  kernel.launch = [](const Matmul& product, const MatmulConfig& config, std::byte*,
                     const Queue& queue) {
    visit_element<From>(product, [&]<class Element>(Element) {
      // Promotion costs little at these sizes, so unscaled 8-bit codes go without it only if exact.
      if constexpr (std::is_same_v<Element, Int8>) {
        if (product.has_integer_sums())
          return launch_decode<Arithmetic<From, Int8, false>>(product, config, queue);
      }
      launch_decode<Arithmetic<From, Element, !folds_scales(From)>>(product, config, queue);
    });
  };
  return kernel;
}

}  // namespace tightbit::cuda::decode
