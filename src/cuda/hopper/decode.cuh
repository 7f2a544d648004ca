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
// - A kernel that `Rounds` gets x as floats. Its warpgroups quantize a stretch of them before they
//   sum it, and its stages have only the weight. Its cluster may hold several tiles of channels,
//   called peers, which share the search for the scales of x.
// - A block fills its ring with a packed weight while the kernel before it finishes.
#pragma once

#include "cuda/hopper/decode_config.h"
#include "cuda/hopper/operand_feed.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/rounded_activations.cuh"
#include "cuda/matmul/block_scales.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/weights/decoders.cuh"
#include "cuda/weights/quads.cuh"

namespace tightbit::cuda::decode {

inline constexpr int kFetchingThreads = kFetchingWarps * kWarpSize;

/// The next kernel may start when this many depth blocks are left to ask for. Its first loads then
/// queue behind our last, and keep the memory busy while we finish. Any sooner, and its ring would
/// be full by then.
inline constexpr int kSuccessorLead = 6;

inline constexpr int kInverseBits = 8;

struct Params {
  OperandFeed w;
  CUtensorMap x;
  /// Of one box. It has no rows beyond the last token, whose sums nothing reads.
  int x_bytes;
  MatmulConfig config;
  int token_tiles;
  /// The warps that cover the channels once are two to this power.
  int row_warp_bits;
  /// The warpgroups that share the same channels.
  int turns;
  /// 1 / turns and 1 / splits, rounded up, with kInverseBits after the point.
  int inverse_turns;
  int inverse_splits;
  int stage_bytes;
  /// The ring's memory, which the sums take over at the end.
  int ring_bytes;
  /// Whether partial sums have scales.
  bool scaled;
  /// For a kernel that rounds x: how, and where in shared memory it goes.
  Encoder encoder;
  int rounded_offset;
  RoundedLayout rounded;
  Matmul product;
};

/// Follows the ring in shared memory, and is followed by each stage's block scales.
template <Source From, int Tokens>
struct Control {
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
  EpilogueTerms<Tokens, kMaxChannels> terms;
  TablesOf<From> tables;
};

/// The depth blocks that are summed with no pause, counted within a thread block's share of K: all
/// of them, unless the kernel rounds x.
struct Stretch {
  int first;
  int end;
  /// A warpgroup's next block, and its place in the ring.
  int next;
  RingCursor ring;
};

template <class Math, int Tokens, bool Rounds>
class DecodeBlock {
 public:
  using Element = typename Math::Element;
  using Total = typename Math::Total;
  static constexpr int kSums = Tokens / 2;

  TB_DEVICE DecodeBlock(const Params& params, uint8_t* memory)
      : p_(params),
        product_(params.product),
        memory_(memory),
        control_(*reinterpret_cast<Control<Math::kSource, Tokens>*>(memory + params.ring_bytes)),
        rounded_(product_, params.rounded, memory + params.rounded_offset,
                 params.config.groups * kGroupThreads),
        peer_(Rounds ? ptx::cluster_rank() * p_.inverse_splits >> kInverseBits : 0),
        split_(ptx::cluster_rank() - peer_ * p_.config.splits),
        depth_(product_.k, split_, p_.config.splits),
        scaled_(Math::kInBlocks && p_.scaled) {
    const uint32_t index = ptx::cluster_index() * peers() + peer_;
    const uint32_t channel_tile = p_.token_tiles == 1 ? index : index / p_.token_tiles;
    tile_ = {first_token_of(index - channel_tile * p_.token_tiles, Tokens, product_.m),
             static_cast<int>(channel_tile) * p_.config.channels, Tokens, p_.config.channels};
  }

  TB_DEVICE void run() {
    const int warp = warp_index();
    const int row_warps = 1 << p_.row_warp_bits;
    const int summing_warps = p_.config.groups * kGroupWarps;

    const int row = (warp & (row_warps - 1)) * kWarpRows;
    const int turn = warp >> p_.row_warp_bits;
    if (warp == summing_warps) prepare_ring(row_warps);
    if constexpr (Rounds) rounded_.prepare();
    if constexpr (Math::kSource == Source::quads) {
      if (product_.w.is<Nvfp4>()) control_.tables.fill(threadIdx.x, blockDim.x);
    }
    __syncthreads();

    Total totals[kSums] = {};
    if (warp < summing_warps) {
      sum(row, turn, totals);
    } else {
      // These warps have no part in measuring x, but its barrier counts them.
      if (cluster_measures()) ptx::arrive_in_cluster();
      if (warp == summing_warps) {
        load_weight();
        __syncwarp();
        fetch_terms();
      } else {
        load_activations();
      }
      if (depth_.count <= p_.config.stages) await_measuring();
    }

    __syncwarp();
    __syncthreads();
    if (warp < summing_warps) sum_tile(turn).put(totals, 0, row);
    finish();
  }

 private:
  static constexpr int kTokenTileBytes = Tokens * kRowBytes;
  static constexpr int kWeightOffset = Rounds ? 0 : Math::kActivationBytes * kTokenTileBytes;
  static constexpr int kSlices = kDepthBlock / kSliceColumns;
  static constexpr bool kAccumulates = !Math::kInBlocks;

  [[nodiscard]] TB_DEVICE SharedAddress address(int stage, int offset) const {
    return ptx::shared_address(memory_) + stage * p_.stage_bytes + offset;
  }
  [[nodiscard]] TB_DEVICE StageTile tile_at(uint32_t stage, uint32_t offset) const {
    return {address(0, 0), stage, static_cast<uint32_t>(p_.stage_bytes), offset};
  }
  [[nodiscard]] TB_DEVICE StageTile x_tile(int stage, int part) const {
    return tile_at(stage, part * kTokenTileBytes);
  }
  [[nodiscard]] TB_DEVICE SharedAddress w_tile(int stage) const {
    return address(stage, kWeightOffset);
  }
  [[nodiscard]] TB_DEVICE int peers() const { return Rounds ? p_.rounded.peers : 1; }
  [[nodiscard]] TB_DEVICE bool cluster_measures() const {
    return Rounds && p_.rounded.measurers > 1;
  }
  /// The 8-bit codes of x in a stretch's `index`th depth block.
  [[nodiscard]] TB_DEVICE auto x_codes(int index, int stage) const {
    if constexpr (Rounds) {
      return rounded_.codes(index);
    } else {
      return x_tile(stage, 0);
    }
  }
  [[nodiscard]] TB_DEVICE const float* x_scales(int index, int stage) const {
    if constexpr (Rounds) {
      if (product_.x.block_scale.present()) return rounded_.scales(index);
    }
    return scales(stage) + tile_.channels;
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
      if constexpr (!Rounds) ptx::prefetch_map(p_.x);
    }
    if (lane < p_.config.stages) {
      control_.full[lane].init(scaled_ ? 2 + kWarpSize : 2);
      control_.empty[lane].init(scaled_ ? readers * kWarpSize : readers);
    }
    ptx::publish_barriers();
  }

  /// A loader warp does this once, and before it waits for any stage to come back. Arriving would
  /// do for the hardware, but under racecheck the barrier holds until every warp waits at it.
  TB_DEVICE void await_measuring() const {
    if (!cluster_measures()) return;
    __syncwarp();
    ptx::wait_for_cluster();
  }

  /// Calls `body(block, stage)` for each of the thread block's depth blocks, once its stage is
  /// free.
  template <class Body>
  TB_DEVICE void for_each_free_stage(const Body& body) const {
    RingCursor ring;
#pragma unroll 1
    for (int block = 0; block < depth_.count; ++block, ring.advance(p_.config.stages)) {
      if (block == p_.config.stages) await_measuring();
      if (block >= p_.config.stages) control_.empty[ring.stage].wait(ring.empty_parity());
      body(depth_.first + block, ring.stage);
    }
  }

  TB_DEVICE void load_weight() const {
    if (!product_.weight_is_packed) ptx::wait_for_predecessor();
    for_each_free_stage([&](int block, int stage) {
      ptx::Barrier& full = control_.full[stage];
      if (!ptx::elect_one()) return;
      full.arrive_expecting(p_.w.bytes());
      p_.w.load<Math::kSource, kDepthBlock>(w_tile(stage), block, tile_.first_channel, full,
                                            ptx::Reuse::none);
    });
  }

  TB_DEVICE void load_activations() const {
    BlockScaleLoader<kWarpSize, kMaxScaledChannels + Tokens> scale_loader;
    if (scaled_) {
      scale_loader = {product_, tile_, /*with_tokens=*/!Rounds};
      for (int stage = 0; stage < p_.config.stages; ++stage)
        scale_loader.fill_absent(scales(stage));
      __threadfence_block();
    }
    ptx::wait_for_predecessor();
    for_each_free_stage([&](int block, int stage) {
      constexpr int kParts = Rounds ? 0 : Math::kActivationBytes;
      ptx::Barrier& full = control_.full[stage];
      if (block + kSuccessorLead >= depth_.first + depth_.count) ptx::release_successor();
      if (ptx::elect_one()) {
        full.arrive_expecting(kParts * p_.x_bytes);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const int byte = (block * Math::kActivationBytes + part) * kRowBytes;
          ptx::load_box(address(stage, part * kTokenTileBytes), p_.x, {byte, tile_.first_token},
                        full);
        }
      }
      if (scaled_) {
        scale_loader.start_copies(product_, block, scales(stage));
        full.arrive_after_copies();
      }
    });
  }

  TB_DEVICE void fetch_terms() const {
    if (!product_.weight_is_packed) ptx::wait_for_predecessor();
    control_.terms.fetch_of_weight(product_, tile_, lane_index(), kWarpSize);
    ptx::wait_for_predecessor();
    Tile tile = tile_;
    if constexpr (Rounds) tile.tokens = 0;
    control_.terms.fetch_rest(product_, tile, lane_index(), kWarpSize);
  }

  /// Calls `body(index, stage)` for each of this warpgroup's depth blocks in a stretch, once it has
  /// landed.
  template <class Body>
  TB_DEVICE void for_each_block(Stretch& stretch, const Body& body) const {
    RingCursor& ring = stretch.ring;
#pragma unroll 1
    for (; stretch.next < stretch.end; stretch.next += p_.turns) {
      control_.full[ring.stage].wait(ring.full_parity());
      body(stretch.next - stretch.first, ring.stage);
      ring.advance(p_.config.stages, p_.turns);
    }
  }

  /// Calls `body(stretch)` for each stretch, with its activations ready.
  template <class Body>
  TB_DEVICE void for_each_stretch(int turn, const Body& body) {
    Stretch stretch{.first = 0, .end = depth_.count, .next = turn, .ring = {.stage = turn}};
    if constexpr (!Rounds) {
      body(stretch);
    } else {
      ptx::wait_for_predecessor();
      rounded_.start(depth_, peer_, control_.terms.token_factor);
#pragma unroll 1
      for (; stretch.first < depth_.count; stretch.first = stretch.end) {
        stretch.end = min(stretch.first + p_.rounded.stretch, depth_.count);
        if (stretch.first > 0) rounded_.sync();
        rounded_.round(p_.encoder, depth_.first + stretch.first, depth_.first + depth_.count);
        body(stretch);
      }
    }
  }

  /// Each lane speaks for its own reads of scales: `compute-sanitizer` follows nothing less direct.
  TB_DEVICE void release(int stage) const {
    __syncwarp();
    if (scaled_ || lane_index() == 0) control_.empty[stage].arrive();
  }

  TB_DEVICE void sum(int row, int turn, Total (&totals)[kSums]) {
    const WarpPlace place{tile_.first_channel, tile_.channels, row,
                          (depth_.first + turn) * kSlices};
    // All else that these warps read comes through the ring, and they write after a barrier.
    if (!product_.weight_is_packed) ptx::wait_for_predecessor();

    if constexpr (Math::kSource == Source::direct) {
      for_each_stretch(turn, [&](Stretch& stretch) {
        sum_blocks(row, stretch, totals, [&](int index, int stage, auto& sums) {
          start_product<Element>(
              sums, tile_at(stage, kWeightOffset + row / kGroupRows * kGroupRows * kRowBytes),
              x_codes(index, stage), kAccumulates);
        });
      });
    } else if constexpr (Math::kSource == Source::quads) {
      const QuadDecoder decoder(product_, place, control_.tables);
      for_each_stretch(turn, [&](Stretch& stretch) {
        decoder.visit<2>([&](auto variant) {
          sum_blocks(row, stretch, totals, [&](int index, int stage, auto& sums) {
            QuadDecoder::Slice weights[kSlices];
#pragma unroll
            for (int batch = 0; batch < kSlices * variant.kTerms; ++batch) {
              const int slice = batch % kSlices;
              QuadDecoder::Raw raw;
              decoder.load(variant, w_tile(stage), slice, raw);
              if (batch >= kSlices) ptx::wait_for_batches<1>();
              decoder.decode(variant, raw, batch / kSlices, weights[slice]);
              start_product<Element>(sums, weights[slice], x_codes(index, stage), batch > 0,
                                     slice * QuadDecoder::kSliceSteps);
            }
          });
        });
      });
      decoder.restore(totals, place);
    } else {
      DecoderOf<Math, kDepthBlock> decoder(product_, place);
      for_each_stretch(turn, [&](Stretch& stretch) {
        decoder.visit([&](auto variant) {
          sum_blocks(row, stretch, totals, [&](int index, int stage, auto& sums) {
            const int block = depth_.first + index;
            // One slice is decoded while the tensor cores have the other.
            uint32_t weights[kSlices][kSteps][4];
            decoder.decode(variant, w_tile(stage), 0, block * kSlices + 1, weights[0]);
            start_product<Element>(sums, weights[0], x_tile(stage, 0), kAccumulates);
            if constexpr (kAccumulates) ptx::wait_for_batches<1>();
            decoder.decode(variant, w_tile(stage), 1, (block + p_.turns) * kSlices, weights[1]);
            start_product<Element>(sums, weights[1], x_tile(stage, 1), /*accumulate=*/true);
          });
        });
      });
      decoder.restore(totals);
    }
  }

  /// `start(index, stage, sums)` starts the matrix instructions of the stretch's `index`th depth
  /// block. If the sums run the whole length of K, its last batch stays in flight, and the stage
  /// before is released.
  template <class Start>
  TB_DEVICE void sum_blocks(int row, Stretch& stretch, Total (&totals)[kSums],
                            const Start& start) const {
    if constexpr (kAccumulates) {
      int previous = -1;
      for_each_block(stretch, [&](int index, int stage) {
        start(index, stage, totals);
        ptx::wait_for_batches<1>();
        if (previous >= 0) release(previous);
        previous = stage;
      });
      await_products(totals);
      if (Rounds && previous >= 0) release(previous);
    } else {
      for_each_block(stretch, [&](int index, int stage) {
        typename Math::Partial partials[kSums];
        start(index, stage, partials);
        await_products(partials);
        if (scaled_) {
          add_scaled(totals, partials, scales(stage) + row, x_scales(index, stage));
        } else {
#pragma unroll
          for (int i = 0; i < kSums; ++i) totals[i] += static_cast<float>(partials[i]);
        }
        release(stage);
      });
    }
  }

  /// The blocks that split a tile's K each finish a share of it.
  TB_DEVICE void finish() const {
    const int splits = p_.config.splits;
    const bool is_alone = splits * peers() == 1;
    if (!is_alone) ptx::arrive_in_cluster();
    // Where x is rounded, the loader warps leave the writing to the rest. They sat out the
    // warpgroups' own barrier, and `compute-sanitizer` then misses the block's barrier below.
    const int writers = Rounds ? p_.config.groups * kGroupThreads : blockDim.x;
    const bool writes = !Rounds || threadIdx.x < writers;
    const int thread = split_ * writers + threadIdx.x;
    const TileWriter writer(product_, tile_, control_.terms, {thread, splits * writers});
    const int parts = splits * p_.turns;
    // Few tokens leave a thread one at most, and many leave few parts.
    constexpr int kTokensAtOnce = Tokens >= 64 ? 4 : 1;
    constexpr int kPartsAtOnce = Tokens >= 64 ? 2 : 4;
    if (is_alone) {
      __syncthreads();
      if (!writes) return;
      writer.template write<Total, kTokensAtOnce, kPartsAtOnce>(parts, [&](int turn) {
        return
            [sums = sum_tile(turn)](int token, int channel) { return sums.quad(token, channel); };
      });
      return;
    }
    ptx::wait_for_cluster();
    if (!writes) return ptx::meet_cluster();
    writer.template write<Total, kTokensAtOnce, kPartsAtOnce>(parts, [&](int index) {
      const int rank = index * p_.inverse_turns >> kInverseBits;
      const SharedAddress own = ptx::shared_address(&sum_tile(index - rank * p_.turns).quad(0, 0));
      const SharedAddress first = ptx::in_block(own, peer_ * splits + rank);
      return [&, first](int token, int channel) {
        const int offset = SumTile<Total>::bytes(token, tile_.channels) + channel * sizeof(Total);
        return __builtin_bit_cast(Quad<Total>, ptx::load_from_cluster(first + offset));
      };
    });
    ptx::meet_cluster();
  }

  const Params& p_;
  const Matmul& product_;
  uint8_t* memory_;
  Control<Math::kSource, Tokens>& control_;
  RoundedActivations<Element, Tokens> rounded_;
  // A block's rank in its cluster is peer_ * splits + split_.
  int peer_;
  int split_;
  DepthRange depth_;
  bool scaled_;
  Tile tile_;
};

template <class Math, int Tokens, bool Rounds>
__global__ void __maxnreg__(registers(Math::kSource, Tokens, Rounds))
    hopper_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  DecodeBlock<Math, Tokens, Rounds>(params, memory).run();
}

}  // namespace tightbit::cuda::decode
