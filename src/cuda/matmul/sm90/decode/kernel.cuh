// The decode kernel: out[M, N] = x[M, K] * w[N, K].T for few tokens (an LLM's decode phase), on
// `wgmma` and TMA.
//
// The time goes to reading the weight, so the aim is to have loads in flight on every SM from the
// first microsecond to the last. A CTA computes one tile of 8 to 128 tokens by 64 to 256 channels
// (rows of w), and exits. The operands are swapped: channels take `wgmma`'s M, which is fixed at
// 64, and tokens its N, which steps by 8.
//
//   producer warps       two pipelines in shared memory     1 to 4 consumer warpgroups
//
//   weight warp --TMA--> stages of one K tile of 128 --full--> dequantize w in registers (not W8A8)
//   x warp      --TMA--> stages of one K tile       <-empty-- wgmma into accumulators
//                                                                    |
//   all warps: add the parts in order, apply scales and bias <-- shared memory of the cluster
//
// The weight comes from DRAM, and x from L2. So x has fewer stages, which leaves the weight more
// room. The weight warp ends by loading the epilogue's scales and bias. The x warp also copies any
// fp32 block scales of FP8 and INT8, for the promotion of each K tile. Other scales come with the
// weight.
//
// Few tokens make few tiles, so K is divided twice:
// - Split-K, among the CTAs of a cluster. Each takes a run of consecutive K tiles.
// - Sliced-K, within a CTA. A warpgroup covers 64 channels. Where there are more warpgroups than
//   the channels need, they form `k_slices` sets, which take the CTA's K tiles round-robin.
// A tile so has split_k * k_slices parts. Every CTA of the cluster adds them up for a share of the
// outputs, in a fixed order, so there is no workspace, no atomic and no variation between runs.
//
// With PDL this grid starts before the previous kernel (the primary grid) ends. A packed weight is
// constant, so its pipeline fills meanwhile. All else waits for that grid.
//
// With fused activation quantization (`FusesQuant`), x arrives in fp16 or bf16. The consumers
// quantize a chunk of K tiles into shared memory and then run its MMAs, so TMA carries
// only the weight: see quantizer.cuh. A cluster may then hold several tiles of channels, to share
// the search for each token's amax.
//
// With `IsGrouped`, w is a stack of experts, which the tensor maps take as one more axis. A CTA
// first finds its group (group_tiles.cuh), and its `wgmma`s are only as wide as its tokens need. It
// may apply the activation to its outputs: see activation.cuh.
//
// config.cpp chooses the tile, the splits and the stages, and launch.cuh lays out shared memory.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/common/epilogue.cuh"
#include "cuda/matmul/common/group_tiles.cuh"
#include "cuda/matmul/sm90/decode/activation.cuh"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/decode/quantizer.cuh"
#include "cuda/matmul/sm90/operand_loader.cuh"
#include "cuda/matmul/sm90/pipeline.cuh"
#include "cuda/matmul/weights/decoders.cuh"
#include "cuda/matmul/weights/w4a8.cuh"
#include "cuda/ptx/mma.cuh"

namespace tightbit::cuda::decode {

inline constexpr int kProducerThreads = kProducerWarps * kWarpSize;

/// The dependent grid may start when this many K tiles of the weight are left to load. Its first
/// loads then queue behind our last, and keep the memory busy while we finish. Any sooner, and its
/// pipeline would be full by then.
inline constexpr int kDependentLead = 6;

inline constexpr int kInverseBits = 8;

struct Params {
  OperandLoader w;
  CUtensorMap x;
  /// Of one stage. A TMA box has no rows beyond the last token, whose accumulators nothing reads.
  int x_bytes;
  MatmulConfig config;
  TileScheduler scheduler;
  /// The warps that cover the channels once are two to this power.
  int row_warp_bits;
  /// The warpgroups that share the same channels.
  int k_slices;
  /// 1 / k_slices, rounded up, with kInverseBits after the point.
  int inverse_k_slices;
  Pipelines pipelines;
  /// Of all the stages. The accumulators take that memory over for the epilogue.
  int pipeline_bytes;
  /// Whether fp32 block scales multiply each K tile's accumulators.
  bool scaled;
  /// For `FusesQuant`: how x is encoded.
  Encoder encoder;
  /// Where the quantizer's codes lie in shared memory, or a GroupStorage.
  int tail_offset;
  QuantizerLayout quantizer;
  Matmul product;
};

struct Barriers {
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
};

/// Shared memory is: stages of x | of the weight | Control | block scales | the tail.
template <Scheme S, int Tokens>
struct Control {
  Barriers w;
  Barriers x;
  EpilogueOperands<Tokens, kMaxChannels> epilogue;
  TablesOf<S> tables;
};

/// The tail of a grouped product.
struct GroupStorage {
  Matmul product;
  /// For the epilogue, so that the mainloop need not keep it in registers.
  WorkTile work;
};

/// Where one K tile's operands are.
struct Stages {
  int w;
  int x;
};

/// K tiles that the consumers multiply without a pause, counted from the CTA's first. That is all
/// of them, unless the kernel quantizes x.
struct KChunk {
  int first;
  int end;
  /// This warpgroup's next K tile, and the stages that it arrives in.
  int next;
  PipelineState w;
  PipelineState x;
};

/// A `wgmma` from registers takes as long for 8 tokens as for 64, which is about as long as its
/// weights take to arrive. `mma.sync` is 10% faster for 8 tokens, and slower for 16.
template <class Traits>
constexpr bool uses_mma_sync(int tokens) {
  return Traits::kActivationBytes == 2 && !Traits::kPromotes && tokens == 8;
}

/// One thread's part in one CTA. `Traits` is an MmaTraits, and `Tokens` the most that a tile has.
template <class Traits, int Tokens, bool FusesQuant, bool IsGrouped>
class DecodeCta {
 public:
  using Element = typename Traits::Element;
  using Accumulator = typename Traits::Accumulator;
  static constexpr Scheme kScheme = Traits::kScheme;
  static constexpr int kAccumulators = Tokens / 2;

  static constexpr bool kHasAnyWidth =
      has_any_width(kScheme) && !FusesQuant && !uses_mma_sync<Traits>(Tokens);
  using Work = std::conditional_t<IsGrouped, GroupWork, WorkTile>;

  TB_DEVICE static int tile_tokens(const Params& params) {
    return kHasAnyWidth ? params.config.tokens : Tokens;
  }

  TB_DEVICE DecodeCta(const Params& params, uint8_t* memory, const Matmul& product,
                      const Work& work)
      : p_(params),
        product_(product),
        memory_(memory),
        control_(*reinterpret_cast<Control<kScheme, Tokens>*>(memory + params.pipeline_bytes)),
        quantizer_(product_, params.quantizer, memory + params.tail_offset,
                   params.config.warpgroups * kWarpgroupThreads),
        work_(work),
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
      ptx::fence_operands(acc);
      if constexpr (IsGrouped) {
        // What a decoder takes from the parameters needs no register, unlike the shared copy.
        Matmul product = p_.product;
        product.groups.select(work_.of_group.group, product.w, product.bias);
        consume(product, row, k_slice, acc);
      } else {
        consume(product_, row, k_slice, acc);
      }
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
      const Pipeline& own = warp == consumer_warps ? p_.pipelines.w : p_.pipelines.x;
      if (work_.k_tiles.count <= own.stages) wait_for_amax();
    }

    __syncwarp();
    __syncthreads();
    if (warp < consumer_warps) accumulator_tile(k_slice).put(acc, 0, row);
    if constexpr (IsGrouped) {
      const WorkTile& kept = reinterpret_cast<GroupStorage*>(memory_ + p_.tail_offset)->work;
      work_.tile.first_token = kept.tile.first_token;
      work_.tile.first_channel = kept.tile.first_channel;
      work_.split = kept.split;
      if (p_.product.groups.activates) return activating_epilogue();
    }
    epilogue();
  }

 private:
  /// Decoders take a K tile in two fragments of 64 columns.
  static constexpr int kFragments = kTileK / kFragmentK;
  /// Whether the MMAs add straight into `acc`, through all of K.
  static constexpr bool kAccumulatesInPlace = !Traits::kPromotes;

  [[nodiscard]] TB_DEVICE StageTile tile_in(const Pipeline& pipeline, uint32_t stage,
                                            uint32_t offset) const {
    return {ptx::shared_address(memory_), stage, static_cast<uint32_t>(pipeline.stage_bytes),
            offset};
  }
  /// A K tile of x is one box of [tokens x 128 bytes], or two if x has 16 bits.
  [[nodiscard]] TB_DEVICE StageTile x_box(int stage, int box) const {
    return tile_in(p_.pipelines.x, stage, box * work_.tile.tokens * kRowBytes);
  }
  [[nodiscard]] TB_DEVICE SharedAddress w_tile(int stage) const {
    return tile_in(p_.pipelines.w, stage, p_.pipelines.x.bytes()).address();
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
    const Tile& tile = work_.tile;
    return {memory_ + k_slice * AccumulatorTile<float>::bytes(tile.tokens, tile.channels), tile};
  }

  /// `full` counts a producer, and with block scales each lane that copies them. `empty` counts the
  /// consumer warps of one slice, or with block scales their lanes.
  TB_DEVICE void init_barriers(int readers) const {
    const int lane = lane_index();
    if (ptx::elect_one()) {
      p_.w.prefetch_tensor_maps();
      if constexpr (!FusesQuant) ptx::prefetch_tensor_map(p_.x);
    }
    if (lane < p_.pipelines.w.stages) {
      control_.w.full[lane].init(1);
      control_.w.empty[lane].init(readers);
      control_.x.full[lane].init(scaled_ ? 1 + kWarpSize : 1);
      control_.x.empty[lane].init(scaled_ ? readers * kWarpSize : readers);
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
  TB_DEVICE void for_each_empty_stage(Barriers& barriers, int stages, const Body& body) const {
    int k_tile = work_.k_tiles.first;
    const int end = work_.k_tiles.end();
#pragma unroll 1
    for (uint32_t parity = 1; k_tile < end; parity ^= 1) {
      if (k_tile == work_.k_tiles.first + stages) wait_for_amax();
      const int phase_end = min(k_tile + stages, end);
#pragma unroll 1
      for (int stage = 0; k_tile < phase_end; ++stage, ++k_tile) {
        barriers.empty[stage].wait(parity);
        body(k_tile, stage);
      }
    }
  }

  TB_DEVICE void produce_weight() const {
    if (!product_.weight_is_packed) ptx::wait_for_primary_grid();
    const auto produce = [&](bool is_reread, auto... matrix) TB_INLINE_LAMBDA {
      const auto fill = [&](const auto& load) TB_INLINE_LAMBDA {
        for_each_empty_stage(control_.w, p_.pipelines.w.stages, [&](int k_tile, int stage) {
          if (ptx::elect_one()) load(w_tile(stage), k_tile, control_.w.full[stage]);
        });
      };
      const auto reuse = is_reread ? ptx::Reuse::likely : ptx::Reuse::none;
      p_.w.template visit<kScheme, kTileK>(work_.tile.first_channel, reuse, fill, matrix...);
    };
    if constexpr (IsGrouped) {
      produce(work_.of_group.has_neighbours, ptx::MatrixIndex{work_.of_group.group});
    } else {
      // A stage of row-major 4-bit codes takes only half of each cache line.
      produce(product_.m > work_.tile.tokens || kScheme == Scheme::w4a4);
    }
  }

  /// With `FusesQuant` it loads no x, but still brings block scales and launches the next grid.
  TB_DEVICE void produce_activations() const {
    const int stages = p_.pipelines.x.stages;
    BlockScaleLoader<kWarpSize, kMaxScaledChannels + Tokens> scale_loader;
    if (scaled_) {
      scale_loader = {product_, work_.tile, /*with_tokens=*/!FusesQuant};
      for (int stage = 0; stage < stages; ++stage) scale_loader.fill_absent(scales(stage));
      __threadfence_block();
    }
    const int launch_from = work_.k_tiles.end() - kDependentLead - (p_.pipelines.w.stages - stages);
    ptx::wait_for_primary_grid();
    const auto produce = [&](bool has_scales) TB_INLINE_LAMBDA {
      for_each_empty_stage(control_.x, stages, [&](int k_tile, int stage) {
        constexpr int kBoxes = FusesQuant ? 0 : Traits::kActivationBytes;
        ptx::Mbarrier& full = control_.x.full[stage];
        if (ptx::elect_one()) {
          full.arrive_and_expect_tx(p_.x_bytes);
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            const int byte = (k_tile * kBoxes + box) * kRowBytes;
            ptx::tma_load(x_box(stage, box).address(), p_.x, {byte, work_.tile.first_token}, full);
          }
        }
        if (k_tile >= launch_from) ptx::launch_dependents();
        if (!has_scales) return;
        scale_loader.start_copies(product_, k_tile, scales(stage));
        full.arrive_after_cp_async();
      });
    };
    scaled_ ? produce(true) : produce(false);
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

  /// Calls `body(index, stages)` for each of this warpgroup's K tiles in a chunk, once its stages
  /// are full. `index` counts from the chunk's first.
  template <class Body>
  TB_DEVICE void for_each_full_stage(KChunk& chunk, const Body& body) const {
#pragma unroll 1
    for (; chunk.next < chunk.end; chunk.next += p_.k_slices) {
      control_.w.full[chunk.w.stage].wait(chunk.w.full_parity());
      control_.x.full[chunk.x.stage].wait(chunk.x.full_parity());
      body(chunk.next - chunk.first, Stages{chunk.w.stage, chunk.x.stage});
      chunk.w.advance(p_.pipelines.w.stages, p_.k_slices);
      chunk.x.advance(p_.pipelines.x.stages, p_.k_slices);
    }
  }

  /// Calls `body(chunk)` for each chunk, with its activations ready.
  template <class Body>
  TB_DEVICE void for_each_chunk(int k_slice, const Body& body) {
    const KTileRange k_tiles = work_.k_tiles;
    KChunk chunk{.first = 0, .end = k_tiles.count, .next = k_slice, .w = {k_slice}, .x = {k_slice}};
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

  TB_DEVICE static void release(ptx::Mbarrier& empty) {
    __syncwarp();
    if (ptx::elect_one()) empty.arrive();
  }

  /// With block scales every lane arrives, since `compute-sanitizer` reports a race if one lane
  /// arrives for the others' reads.
  TB_DEVICE void release(Stages stages) const {
    __syncwarp();
    const bool is_elected = ptx::elect_one();
    if (is_elected) control_.w.empty[stages.w].arrive();
    if (is_elected || scaled_) control_.x.empty[stages.x].arrive();
  }

  [[nodiscard]] TB_DEVICE Width width() const {
    if constexpr (IsGrouped) {
      return Width(round_up(work_.rows(), ptx::width_step(Tokens)));
    } else {
      return Width(work_.tile.tokens);
    }
  }

  /// With promotion, ptxas would serialize instructions of any width. So there a narrow tile's MMAs
  /// read on into the weight, for accumulators that are never stored.
  template <class Into, class Weights, class X>
  TB_DEVICE void multiply(Into& into, const Weights& weights, const X& x, bool accumulate) const {
    if constexpr (kHasAnyWidth && kAccumulatesInPlace) {
      issue_wgmmas<Element>(into, weights, x, accumulate, width());
    } else {
      issue_wgmmas<Element>(into, weights, x, accumulate);
    }
  }

  /// Gives `mainloop` the scheme's way to issue one K tile's MMAs.
  TB_DEVICE void consume(const Matmul& product, int row, int k_slice,
                         Accumulator (&acc)[kAccumulators]) {
    const WarpPlace place{work_.tile.first_channel, work_.tile.channels, row,
                          (work_.k_tiles.first + k_slice) * kFragments};
    // Decoders read some of the weight's tables from global memory. All else comes through the
    // pipeline, and outputs are written after a barrier.
    if (!product.weight_is_packed) ptx::wait_for_primary_grid();

    if constexpr (kScheme == Scheme::w8a8) {
      const int w_offset =
          p_.pipelines.x.bytes() + row / kWarpgroupRows * kWarpgroupRows * kRowBytes;
      for_each_chunk(k_slice, [&](KChunk& chunk) {
        mainloop(row, chunk, acc, [&](int index, Stages stages, auto& into) {
          multiply(into, tile_in(p_.pipelines.w, stages.w, w_offset), x_codes(index, stages.x),
                   kAccumulatesInPlace);
        });
      });
    } else if constexpr (kScheme == Scheme::w4a8) {
      const W4A8Decoder decoder(product, place, control_.tables);
      for_each_chunk(k_slice, [&](KChunk& chunk) {
        decoder.visit<2>([&](auto variant) {
          mainloop(row, chunk, acc, [&](int index, Stages stages, auto& into) {
            W4A8Decoder::Fragment weights[kFragments];
#pragma unroll
            for (int group = 0; group < kFragments * variant.kLimbs; ++group) {
              const int fragment = group % kFragments;
              W4A8Decoder::Raw raw;
              decoder.load(variant, w_tile(stages.w), fragment, raw);
              if (group >= kFragments) ptx::wgmma_wait<1>();
              decoder.decode(variant, raw, group / kFragments, weights[fragment]);
              issue_wgmmas<Element>(into, weights[fragment], x_codes(index, stages.x), group > 0,
                                    fragment * W4A8Decoder::kFragmentSteps);
            }
          });
        });
      });
      decoder.restore(acc, place);
    } else {
      DecoderOf<Traits, kTileK> decoder(product, place);
      for_each_chunk(k_slice, [&](KChunk& chunk) {
        decoder.visit([&](auto variant) {
          if constexpr (uses_mma_sync<Traits>(Tokens)) {
            mma_mainloop(decoder, variant, chunk, acc);
          } else if constexpr (kAccumulatesInPlace) {
            decoding_mainloop(decoder, variant, chunk, acc);
          } else {
            mainloop(row, chunk, acc, [&](int /*index*/, Stages stages, auto& into) {
              uint32_t weights[kFragments][kSteps][4];
#pragma unroll
              for (int part = 0; part < kFragments; ++part) {
                decoder.decode(variant, decoder.load(variant, w_tile(stages.w), part), 0,
                               weights[part]);
                multiply(into, weights[part], x_box(stages.x, part), part > 0);
              }
            });
          }
        });
      });
      decoder.restore(acc);
    }
  }

  /// An SM has few warps to hide latency, so this is software-pipelined: one fragment is decoded
  /// while the tensor cores have the last, and the next is on its way from shared memory.
  template <class Decoder, class Variant>
  TB_DEVICE void decoding_mainloop(Decoder& decoder, Variant variant, const KChunk& chunk,
                                   float (&acc)[kAccumulators]) const {
    if (chunk.next >= chunk.end) return;
    PipelineState w = chunk.w;
    PipelineState x = chunk.x;
    control_.w.full[w.stage].wait(w.full_parity());
    auto first = decoder.load(variant, w_tile(w.stage), 0);
    auto second = decoder.load(variant, w_tile(w.stage), 1);
    int k_tile = work_.k_tiles.first + chunk.next;
    int previous_x = -1;
#pragma unroll 1
    do {
      const Stages stages{w.stage, x.stage};
      uint32_t weights[kFragments][kSteps][4];
      decoder.decode(variant, first, k_tile * kFragments + 1, weights[0]);
      control_.x.full[x.stage].wait(x.full_parity());
      multiply(acc, weights[0], x_box(stages.x, 0), /*accumulate=*/true);
      ptx::wgmma_wait<1>();
      if (previous_x >= 0) release(control_.x.empty[previous_x]);
      previous_x = stages.x;
      x.advance(p_.pipelines.x.stages, p_.k_slices);

      // After the last K tile, the same stage is loaded again and never used.
      k_tile += p_.k_slices;
      if (k_tile < work_.k_tiles.end()) {
        w.advance(p_.pipelines.w.stages, p_.k_slices);
        control_.w.full[w.stage].wait(w.full_parity());
      }
      first = decoder.load(variant, w_tile(w.stage), 0);
      decoder.decode(variant, second, k_tile * kFragments, weights[1]);
      second = decoder.load(variant, w_tile(w.stage), 1);
      multiply(acc, weights[1], x_box(stages.x, 1), /*accumulate=*/true);
      release(control_.w.empty[stages.w]);
      ptx::wgmma_wait<1>();
    } while (k_tile < work_.k_tiles.end());
    wait_for_wgmmas(acc);
  }

  /// The same on `mma.sync`.
  template <class Decoder, class Variant>
  TB_DEVICE void mma_mainloop(Decoder& decoder, Variant variant, const KChunk& chunk,
                              float (&acc)[kAccumulators]) const {
    // Odd steps have accumulators of their own, so that no MMA waits for the last.
    float odd[kAccumulators] = {};
    if (chunk.next >= chunk.end) return;
    const uint32_t own_row = swizzled(lane_index() % 8, lane_index() / 8);
    PipelineState w = chunk.w;
    PipelineState x = chunk.x;
    control_.w.full[w.stage].wait(w.full_parity());
    auto first = decoder.load(variant, w_tile(w.stage), 0);
    auto second = decoder.load(variant, w_tile(w.stage), 1);
    int k_tile = work_.k_tiles.first + chunk.next;
#pragma unroll 1
    do {
      const Stages stages{w.stage, x.stage};
      const auto add = [&](auto& raw, int part, int next_fragment) TB_INLINE_LAMBDA {
        const SharedAddress box = x_box(stages.x, part).address();
        uint32_t tokens[kSteps / 2][4];
        ptx::ldmatrix(tokens[0], box + own_row);
        ptx::ldmatrix(tokens[1], box + (own_row ^ 2 * kStepBytes));
        uint32_t weights[kSteps][4];
        decoder.decode(variant, raw, next_fragment, weights);
        raw = decoder.load(variant, w_tile(w.stage), part);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint32_t* b = tokens[step / 2] + step % 2 * 2;
          ptx::mma(Element{}, step % 2 == 0 ? acc : odd, weights[step], b[0], b[1]);
        }
      };
      const int second_fragment = k_tile * kFragments + 1;
      k_tile += p_.k_slices;
      if (k_tile < work_.k_tiles.end()) {
        w.advance(p_.pipelines.w.stages, p_.k_slices);
        control_.w.full[w.stage].wait(w.full_parity());
      }
      control_.x.full[x.stage].wait(x.full_parity());
      x.advance(p_.pipelines.x.stages, p_.k_slices);
      add(first, 0, second_fragment);
      add(second, 1, k_tile * kFragments);
      release(stages);
    } while (k_tile < work_.k_tiles.end());
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) acc[i] += odd[i];
  }

  /// `issue(index, stages, into)` issues the MMAs of the chunk's `index`th K tile.
  template <class Issue>
  TB_DEVICE void mainloop(int row, KChunk& chunk, Accumulator (&acc)[kAccumulators],
                          const Issue& issue) const {
    if constexpr (kAccumulatesInPlace) {
      // A K tile's last MMAs stay in flight, so its stages are released one iteration late.
      Stages previous{-1};
      for_each_full_stage(chunk, [&](int index, Stages stages) {
        issue(index, stages, acc);
        ptx::wgmma_wait<1>();
        if (previous.w >= 0) release(previous);
        previous = stages;
      });
      wait_for_wgmmas(acc);
      if (FusesQuant && previous.w >= 0) release(previous);
    } else {
      // Each K tile starts from zero, and is then promoted: scaled, and added in fp32.
      for_each_full_stage(chunk, [&](int index, Stages stages) {
        typename Traits::MmaAccumulator tile_acc[kAccumulators];
        issue(index, stages, tile_acc);
        wait_for_wgmmas(tile_acc);
        if (scaled_) {
          add_scaled(acc, tile_acc, scales(stages.x) + row, x_scales(index, stages.x));
        } else {
#pragma unroll
          for (int i = 0; i < kAccumulators; ++i) acc[i] += static_cast<float>(tile_acc[i]);
        }
        release(stages);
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
    if (is_alone) {
      __syncthreads();
      if (!writes) return;
      writer.template write_overlapped<Accumulator, Tokens>(parts, [&](int k_slice) {
        return [part = accumulator_tile(k_slice)](int token, int channel) {
          return part.quad(token, channel);
        };
      });
      return;
    }
    ptx::cluster_wait();
    if (!writes) return ptx::cluster_sync_relaxed();
    writer.template write_overlapped<Accumulator, Tokens>(parts, [&](int part) {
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

  TB_DEVICE void activating_epilogue() const {
    const auto& operands = control_.epilogue;
    const SharedTile shared{.accumulators = ptx::shared_address(memory_),
                            .channel_factors = ptx::shared_address(operands.channel_factor),
                            .bias = ptx::shared_address(operands.bias),
                            .token_factors = operands.token_factor,
                            .split_k = p_.config.split_k,
                            .k_slices = p_.k_slices};
    ptx::cluster_sync();
    write_activated<Accumulator>(product_, work_.tile, shared);
    ptx::cluster_sync_relaxed();
  }

  const Params& p_;
  const Matmul& product_;
  uint8_t* memory_;
  Control<kScheme, Tokens>& control_;
  ActivationQuantizer<Element, Tokens> quantizer_;
  Work work_;
  bool scaled_;
};

template <class Traits, int Tokens, bool FusesQuant>
__global__ void __maxnreg__(registers(Traits::kScheme, Tokens, FusesQuant))
    hopper_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  using Cta = DecodeCta<Traits, Tokens, FusesQuant, false>;
  const WorkTile work =
      params.scheduler.work(Cta::tile_tokens(params), params.config.channels, blockIdx.x);
  Cta(params, memory, params.product, work).run();
}

template <class Traits, int Tokens>
__global__ void __maxnreg__(registers(Traits::kScheme, Tokens, false))
    hopper_grouped(const __grid_constant__ Params params) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  using Cta = DecodeCta<Traits, Tokens, false, true>;
  if (threadIdx.x == 0) params.w.prefetch_tensor_maps();
  auto& [product, kept] = *reinterpret_cast<GroupStorage*>(memory + params.tail_offset);
  const GroupWork work = start_group(params.product, params.scheduler, Cta::tile_tokens(params),
                                     params.config.channels, product);
  if (work.rows() == 0) return;
  if (threadIdx.x == 0) kept = work;
  Cta(params, memory, product, work).run();
}

}  // namespace tightbit::cuda::decode
