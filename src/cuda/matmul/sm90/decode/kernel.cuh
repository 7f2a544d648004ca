// The decode kernel: out[M, N] = x[M, K] * w[N, K].T for few tokens (an LLM's decode phase), on
// `wgmma` and TMA.
//
// The time goes to reading the weight, so the aim is to have loads in flight on every SM from the
// first microsecond to the last. A CTA computes one tile of 8 to 128 tokens by 64 to 256 channels
// (rows of w), and exits. The operands are swapped: channels take `wgmma`'s M, which is fixed at
// 64, and tokens its N, which steps by 8.
//
//   producer warps       pipeline in shared memory          1 to 4 consumer warpgroups
//
//   weight warp --TMA--> stage = one K tile of 128 --full--> dequantize w in registers (not W8A8)
//   x warp      --TMA-->         [x | w]           <-empty-- wgmma into accumulators
//                                                                    |
//   all warps: add the parts in order, apply scales and bias <-- shared memory of the cluster
//
// There are two producer warps because one cannot issue both operands' TMA loads fast enough. The
// weight warp then loads the epilogue's scales and bias. The x warp also copies any fp32 block
// scales of FP8 and INT8, for the promotion of each K tile. Other scales come with the weight.
//
// Few tokens make few tiles, so K is divided twice:
// - Split-K, among the CTAs of a cluster. Each takes a run of consecutive K tiles.
// - Sliced-K, within a CTA. A warpgroup covers 64 channels. Where there are more warpgroups than
//   the channels need, they form `k_slices` sets, which take the CTA's K tiles round-robin.
// A tile so has split_k * k_slices parts. Every CTA of the cluster adds them up for a share of the
// outputs, in a fixed order, so there is no workspace, no atomic and no variation between runs.
//
// With PDL this grid starts before the previous kernel (the primary grid) ends. A packed weight is
// constant, so the pipeline fills with it meanwhile. All else waits for that grid.
//
// With fused activation quantization (`FusesQuant`), x arrives in fp16 or bf16. The consumers
// quantize a chunk of K tiles into shared memory and then run its MMAs, so the pipeline carries
// only the weight: see quantizer.cuh. A cluster may then hold several tiles of channels, to share
// the search for each token's amax.
//
// config.cpp chooses the tile, the splits and the stages, and launch.cuh lays out shared memory.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/decode/quantizer.cuh"
#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/matmul/weights/w4a8.cuh"

namespace tightbit::cuda::decode {

inline constexpr int kProducerThreads = kProducerWarps * kWarpSize;

/// The dependent grid may start when this many K tiles are left to load. Its first loads then queue
/// behind our last, and keep the memory busy while we finish. Any sooner, and its pipeline would be
/// full by then.
inline constexpr int kDependentLead = 6;

inline constexpr int kInverseBits = 8;

struct Params {
  OperandLoader w;
  CUtensorMap x;
  /// Of one TMA box. It has no rows beyond the last token, whose accumulators nothing reads.
  int x_bytes;
  MatmulConfig config;
  TileScheduler scheduler;
  /// The warps that cover the channels once are two to this power.
  int row_warp_bits;
  /// The warpgroups that share the same channels.
  int k_slices;
  /// 1 / k_slices, rounded up, with kInverseBits after the point.
  int inverse_k_slices;
  int stage_bytes;
  /// Of all the stages. The accumulators take that memory over for the epilogue.
  int pipeline_bytes;
  /// Whether fp32 block scales multiply each K tile's accumulators.
  bool scaled;
  /// For `FusesQuant`: how x is encoded, and where in shared memory it goes.
  Encoder encoder;
  int quantizer_offset;
  QuantizerLayout quantizer;
  Matmul product;
};

/// Shared memory is: stages | Control | each stage's block scales | the quantizer's codes.
template <Scheme S, int Tokens>
struct Control {
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
  EpilogueOperands<Tokens, kMaxChannels> epilogue;
  TablesOf<S> tables;
};

/// K tiles that the consumers multiply without a pause, counted from the CTA's first. That is all
/// of them, unless the kernel quantizes x.
struct KChunk {
  int first;
  int end;
  /// This warpgroup's next K tile, and the stage that it arrives in.
  int next;
  PipelineState state;
};

/// One thread's part in one CTA. `Traits` is an MmaTraits.
template <class Traits, int Tokens, bool FusesQuant>
class DecodeCta {
 public:
  using Element = typename Traits::Element;
  using Accumulator = typename Traits::Accumulator;
  static constexpr Scheme kScheme = Traits::kScheme;
  static constexpr int kAccumulators = Tokens / 2;

  TB_DEVICE DecodeCta(const Params& params, uint8_t* memory)
      : p_(params),
        product_(params.product),
        memory_(memory),
        control_(*reinterpret_cast<Control<kScheme, Tokens>*>(memory + params.pipeline_bytes)),
        quantizer_(product_, params.quantizer, memory + params.quantizer_offset,
                   params.config.warpgroups * kWarpgroupThreads),
        work_(p_.scheduler.work(Tokens, p_.config.channels, blockIdx.x)),
        scaled_(Traits::kPromotes && p_.scaled) {}

  TB_DEVICE void run() {
    const int warp = warp_index();
    const int row_warps = 1 << p_.row_warp_bits;
    const int consumer_warps = p_.config.warpgroups * kWarpgroupWarps;

    // A consumer warp's first channel in the tile, and its slice of K.
    const int row = (warp & (row_warps - 1)) * kWarpRows;
    const int k_slice = warp >> p_.row_warp_bits;
    if (warp == consumer_warps) init_barriers(row_warps);
    if constexpr (FusesQuant) quantizer_.prepare();
    if constexpr (kScheme == Scheme::w4a8) {
      if (product_.w.is<Nvfp4>()) control_.tables.fill(threadIdx.x, blockDim.x);
    }
    __syncthreads();

    Accumulator acc[kAccumulators] = {};
    if (warp < consumer_warps) {
      consume(row, k_slice, acc);
    } else {
      // Producers have no part in the search for amax, but its cluster barrier counts them.
      if (cluster_finds_amax()) ptx::cluster_arrive();
      if (warp == consumer_warps) {
        produce_weight();
        __syncwarp();
        load_epilogue_operands();
      } else {
        produce_activations();
      }
      // With more K tiles than stages, `for_each_empty_stage` has waited already.
      if (work_.k_tiles.count <= p_.config.stages) wait_for_amax();
    }

    __syncwarp();
    __syncthreads();
    if (warp < consumer_warps) accumulator_tile(k_slice).put(acc, 0, row);
    epilogue();
  }

 private:
  /// A K tile of x is one box of [Tokens x 128 bytes], or two if x has 16 bits.
  static constexpr int kXBoxBytes = Tokens * kRowBytes;
  static constexpr int kWeightOffset = FusesQuant ? 0 : Traits::kActivationBytes * kXBoxBytes;
  /// Decoders take a K tile in two fragments of 64 columns.
  static constexpr int kFragments = kTileK / kFragmentK;
  /// Whether the MMAs add straight into `acc`, through all of K.
  static constexpr bool kAccumulatesInPlace = !Traits::kPromotes;

  [[nodiscard]] TB_DEVICE SharedAddress address(int stage, int offset) const {
    return ptx::shared_address(memory_) + stage * p_.stage_bytes + offset;
  }
  [[nodiscard]] TB_DEVICE StageTile tile_at(uint32_t stage, uint32_t offset) const {
    return {address(0, 0), stage, static_cast<uint32_t>(p_.stage_bytes), offset};
  }
  [[nodiscard]] TB_DEVICE StageTile x_box(int stage, int box) const {
    return tile_at(stage, box * kXBoxBytes);
  }
  [[nodiscard]] TB_DEVICE SharedAddress w_tile(int stage) const {
    return address(stage, kWeightOffset);
  }
  /// The output tiles in this cluster, a power of two, and this CTA's among them. Its rank in the
  /// cluster is tile_rank * split_k + split.
  [[nodiscard]] TB_DEVICE int cluster_tiles() const {
    return FusesQuant ? p_.quantizer.cluster_tiles : 1;
  }
  [[nodiscard]] TB_DEVICE int tile_rank() const { return work_.index & (cluster_tiles() - 1); }
  [[nodiscard]] TB_DEVICE bool cluster_finds_amax() const {
    return FusesQuant && p_.quantizer.amax_ctas > 1;
  }
  /// The 8-bit codes of x in a chunk's `index`th K tile.
  [[nodiscard]] TB_DEVICE auto x_codes(int index, int stage) const {
    if constexpr (FusesQuant) {
      return quantizer_.codes(index);
    } else {
      return x_box(stage, 0);
    }
  }
  [[nodiscard]] TB_DEVICE const float* x_scales(int index, int stage) const {
    if constexpr (FusesQuant) {
      if (product_.x.block_scale.present()) return quantizer_.scales(index);
    }
    return scales(stage) + work_.tile.channels;
  }
  [[nodiscard]] TB_DEVICE float* scales(int stage) const {
    return reinterpret_cast<float*>(&control_ + 1) + stage * (work_.tile.channels + Tokens);
  }
  [[nodiscard]] TB_DEVICE AccumulatorTile<Accumulator> accumulator_tile(int k_slice) const {
    return {memory_ + k_slice * AccumulatorTile<Accumulator>::bytes(Tokens, work_.tile.channels),
            work_.tile};
  }

  /// `full` counts the two producers, and with block scales each lane that copies them. `empty`
  /// counts the consumer warps of one slice, or with block scales their lanes.
  TB_DEVICE void init_barriers(int readers) const {
    const int lane = lane_index();
    if (ptx::elect_one()) {
      p_.w.prefetch_tensor_maps();
      if constexpr (!FusesQuant) ptx::prefetch_tensor_map(p_.x);
    }
    if (lane < p_.config.stages) {
      control_.full[lane].init(scaled_ ? 2 + kWarpSize : 2);
      control_.empty[lane].init(scaled_ ? readers * kWarpSize : readers);
    }
    ptx::fence_barrier_init();
  }

  // The producers.

  /// A producer does this once, and before it waits for any stage to come back. Arriving would do
  /// for the hardware, but under racecheck the barrier holds until every warp waits at it.
  TB_DEVICE void wait_for_amax() const {
    if (!cluster_finds_amax()) return;
    __syncwarp();
    ptx::cluster_wait();
  }

  /// Calls `body(k_tile, stage)` for each of the CTA's K tiles, once its stage is empty.
  template <class Body>
  TB_DEVICE void for_each_empty_stage(const Body& body) const {
    PipelineState state;
#pragma unroll 1
    for (int i = 0; i < work_.k_tiles.count; ++i, state.advance(p_.config.stages)) {
      if (i == p_.config.stages) wait_for_amax();
      if (i >= p_.config.stages) control_.empty[state.stage].wait(state.empty_parity());
      body(work_.k_tiles.first + i, state.stage);
    }
  }

  TB_DEVICE void produce_weight() const {
    if (!product_.weight_is_packed) ptx::wait_for_primary_grid();
    for_each_empty_stage([&](int k_tile, int stage) {
      ptx::Mbarrier& full = control_.full[stage];
      if (!ptx::elect_one()) return;
      full.arrive_and_expect_tx(p_.w.bytes());
      p_.w.load<kScheme, kTileK>(w_tile(stage), k_tile, work_.tile.first_channel, full,
                                 ptx::Reuse::none);
    });
  }

  /// With `FusesQuant` it loads no x, but still brings block scales and launches the next grid.
  TB_DEVICE void produce_activations() const {
    BlockScaleLoader<kWarpSize, kMaxScaledChannels + Tokens> scale_loader;
    if (scaled_) {
      scale_loader = {product_, work_.tile, /*with_tokens=*/!FusesQuant};
      for (int stage = 0; stage < p_.config.stages; ++stage)
        scale_loader.fill_absent(scales(stage));
      __threadfence_block();
    }
    ptx::wait_for_primary_grid();
    for_each_empty_stage([&](int k_tile, int stage) {
      constexpr int kBoxes = FusesQuant ? 0 : Traits::kActivationBytes;
      ptx::Mbarrier& full = control_.full[stage];
      if (k_tile + kDependentLead >= work_.k_tiles.end()) ptx::launch_dependents();
      if (ptx::elect_one()) {
        full.arrive_and_expect_tx(kBoxes * p_.x_bytes);
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          const int byte = (k_tile * Traits::kActivationBytes + box) * kRowBytes;
          ptx::tma_load(address(stage, box * kXBoxBytes), p_.x, {byte, work_.tile.first_token},
                        full);
        }
      }
      if (scaled_) {
        scale_loader.start_copies(product_, k_tile, scales(stage));
        full.arrive_after_cp_async();
      }
    });
  }

  TB_DEVICE void load_epilogue_operands() const {
    if (!product_.weight_is_packed) ptx::wait_for_primary_grid();
    control_.epilogue.fetch_of_weight(product_, work_.tile, lane_index(), kWarpSize);
    ptx::wait_for_primary_grid();
    Tile tile = work_.tile;
    // The quantizer writes the tokens' scales.
    if constexpr (FusesQuant) tile.tokens = 0;
    control_.epilogue.fetch_rest(product_, tile, lane_index(), kWarpSize);
  }

  // The consumers.

  /// Calls `body(index, stage)` for each of this warpgroup's K tiles in a chunk, once its stage is
  /// full. `index` counts from the chunk's first.
  template <class Body>
  TB_DEVICE void for_each_full_stage(KChunk& chunk, const Body& body) const {
    PipelineState& state = chunk.state;
#pragma unroll 1
    for (; chunk.next < chunk.end; chunk.next += p_.k_slices) {
      control_.full[state.stage].wait(state.full_parity());
      body(chunk.next - chunk.first, state.stage);
      state.advance(p_.config.stages, p_.k_slices);
    }
  }

  /// Calls `body(chunk)` for each chunk, with its activations ready.
  template <class Body>
  TB_DEVICE void for_each_chunk(int k_slice, const Body& body) {
    const KTileRange k_tiles = work_.k_tiles;
    KChunk chunk{.first = 0, .end = k_tiles.count, .next = k_slice, .state = {.stage = k_slice}};
    if constexpr (!FusesQuant) {
      body(chunk);
    } else {
      ptx::wait_for_primary_grid();
      quantizer_.start(k_tiles, tile_rank(), control_.epilogue.token_factor);
#pragma unroll 1
      for (; chunk.first < k_tiles.count; chunk.first = chunk.end) {
        chunk.end = min(chunk.first + p_.quantizer.chunk_tiles, k_tiles.count);
        if (chunk.first > 0) quantizer_.sync();
        quantizer_.quantize(p_.encoder, k_tiles.first + chunk.first, k_tiles.end());
        body(chunk);
      }
    }
  }

  /// With block scales every lane arrives, since `compute-sanitizer` reports a race if one lane
  /// arrives for the others' reads.
  TB_DEVICE void release(int stage) const {
    __syncwarp();
    if (scaled_ || lane_index() == 0) control_.empty[stage].arrive();
  }

  /// Gives `mainloop` the scheme's way to issue one K tile's MMAs.
  TB_DEVICE void consume(int row, int k_slice, Accumulator (&acc)[kAccumulators]) {
    const WarpPlace place{work_.tile.first_channel, work_.tile.channels, row,
                          (work_.k_tiles.first + k_slice) * kFragments};
    // Decoders read some of the weight's tables from global memory. All else comes through the
    // pipeline, and outputs are written after a barrier.
    if (!product_.weight_is_packed) ptx::wait_for_primary_grid();

    if constexpr (kScheme == Scheme::w8a8) {
      const int w_offset = kWeightOffset + row / kWarpgroupRows * kWarpgroupRows * kRowBytes;
      for_each_chunk(k_slice, [&](KChunk& chunk) {
        mainloop(row, chunk, acc, [&](int index, int stage, auto& into) {
          issue_wgmmas<Element>(into, tile_at(stage, w_offset), x_codes(index, stage),
                                kAccumulatesInPlace);
        });
      });
    } else if constexpr (kScheme == Scheme::w4a8) {
      const W4A8Decoder decoder(product_, place, control_.tables);
      for_each_chunk(k_slice, [&](KChunk& chunk) {
        decoder.visit<2>([&](auto variant) {
          mainloop(row, chunk, acc, [&](int index, int stage, auto& into) {
            W4A8Decoder::Fragment weights[kFragments];
#pragma unroll
            for (int group = 0; group < kFragments * variant.kLimbs; ++group) {
              const int fragment = group % kFragments;
              W4A8Decoder::Raw raw;
              decoder.load(variant, w_tile(stage), fragment, raw);
              if (group >= kFragments) ptx::wgmma_wait<1>();
              decoder.decode(variant, raw, group / kFragments, weights[fragment]);
              issue_wgmmas<Element>(into, weights[fragment], x_codes(index, stage), group > 0,
                                    fragment * W4A8Decoder::kFragmentSteps);
            }
          });
        });
      });
      decoder.restore(acc, place);
    } else {
      DecoderOf<Traits, kTileK> decoder(product_, place);
      for_each_chunk(k_slice, [&](KChunk& chunk) {
        decoder.visit([&](auto variant) {
          mainloop(row, chunk, acc, [&](int index, int stage, auto& into) {
            const int k_tile = work_.k_tiles.first + index;
            // One fragment is decoded while the tensor cores have the other.
            uint32_t weights[kFragments][kSteps][4];
            decoder.decode(variant, w_tile(stage), 0, k_tile * kFragments + 1, weights[0]);
            issue_wgmmas<Element>(into, weights[0], x_box(stage, 0), kAccumulatesInPlace);
            if constexpr (kAccumulatesInPlace) ptx::wgmma_wait<1>();
            decoder.decode(variant, w_tile(stage), 1, (k_tile + p_.k_slices) * kFragments,
                           weights[1]);
            issue_wgmmas<Element>(into, weights[1], x_box(stage, 1), /*accumulate=*/true);
          });
        });
      });
      decoder.restore(acc);
    }
  }

  /// `issue(index, stage, into)` issues the MMAs of the chunk's `index`th K tile.
  template <class Issue>
  TB_DEVICE void mainloop(int row, KChunk& chunk, Accumulator (&acc)[kAccumulators],
                          const Issue& issue) const {
    if constexpr (kAccumulatesInPlace) {
      // A K tile's last MMAs stay in flight, so a stage is released one iteration late.
      int previous = -1;
      for_each_full_stage(chunk, [&](int index, int stage) {
        issue(index, stage, acc);
        ptx::wgmma_wait<1>();
        if (previous >= 0) release(previous);
        previous = stage;
      });
      wait_for_wgmmas(acc);
      if (FusesQuant && previous >= 0) release(previous);
    } else {
      // Each K tile starts from zero, and is then promoted: scaled, and added in fp32.
      for_each_full_stage(chunk, [&](int index, int stage) {
        typename Traits::MmaAccumulator tile_acc[kAccumulators];
        issue(index, stage, tile_acc);
        wait_for_wgmmas(tile_acc);
        if (scaled_) {
          add_scaled(acc, tile_acc, scales(stage) + row, x_scales(index, stage));
        } else {
#pragma unroll
          for (int i = 0; i < kAccumulators; ++i) acc[i] += static_cast<float>(tile_acc[i]);
        }
        release(stage);
      });
    }
  }

  /// The CTAs that split a tile's K each reduce and write a share of its outputs.
  TB_DEVICE void epilogue() const {
    const int split_k = p_.config.split_k;
    const bool is_alone = split_k * cluster_tiles() == 1;
    if (!is_alone) ptx::cluster_arrive();
    // With `FusesQuant` the producers leave the writing to the consumers. They sat out the
    // quantizer's barrier, and `compute-sanitizer` then misses the CTA's barrier below.
    const int writers = FusesQuant ? p_.config.warpgroups * kWarpgroupThreads : blockDim.x;
    const bool writes = !FusesQuant || threadIdx.x < writers;
    const int thread = work_.split * writers + threadIdx.x;
    const TileWriter writer(product_, work_.tile, control_.epilogue, {thread, split_k * writers});
    const int parts = split_k * p_.k_slices;
    // The loads in flight: a small tile has many parts and a token at most for each thread, and
    // a large tile the reverse.
    constexpr int kTokensAtOnce = Tokens >= 64 ? 4 : 1;
    constexpr int kPartsAtOnce = Tokens >= 64 ? 2 : 4;
    if (is_alone) {
      __syncthreads();
      if (!writes) return;
      writer.template write<Accumulator, kTokensAtOnce, kPartsAtOnce>(parts, [&](int k_slice) {
        return [part = accumulator_tile(k_slice)](int token, int channel) {
          return part.quad(token, channel);
        };
      });
      return;
    }
    ptx::cluster_wait();
    if (!writes) return ptx::cluster_sync_relaxed();
    writer.template write<Accumulator, kTokensAtOnce, kPartsAtOnce>(parts, [&](int part) {
      const int split = part * p_.inverse_k_slices >> kInverseBits;
      const SharedAddress own =
          ptx::shared_address(&accumulator_tile(part - split * p_.k_slices).quad(0, 0));
      const SharedAddress first = ptx::map_to_cta(own, tile_rank() * split_k + split);
      return [&, first](int token, int channel) {
        const int offset = AccumulatorTile<Accumulator>::bytes(token, work_.tile.channels) +
                           channel * sizeof(Accumulator);
        return __builtin_bit_cast(Quad<Accumulator>, ptx::load_from_cluster(first + offset));
      };
    });
    // No CTA may exit while another still reads its shared memory.
    ptx::cluster_sync_relaxed();
  }

  const Params& p_;
  const Matmul& product_;
  uint8_t* memory_;
  Control<kScheme, Tokens>& control_;
  ActivationQuantizer<Element, Tokens> quantizer_;
  WorkTile work_;
  bool scaled_;
};

template <class Traits, int Tokens, bool FusesQuant>
__global__ void __maxnreg__(registers(Traits::kScheme, Tokens, FusesQuant))
    hopper_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  DecodeCta<Traits, Tokens, FusesQuant>(params, memory).run();
}

}  // namespace tightbit::cuda::decode
