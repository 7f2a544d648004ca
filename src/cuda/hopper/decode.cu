// Hopper, few tokens. The time goes to reading the weight, so the aim is to have loads in flight on
// every multiprocessor from the first microsecond to the last.
//
// - Channels take the fixed 64-row side of `wgmma`, and tokens the side that steps by 8.
// - A thread block is one or two warpgroups and a loader warp, around a ring of stages. A stage is
//   one depth block: [channels x 128 bytes] of the weight, then one or two [tokens x 128 bytes] of
//   x.
// - K is split over a cluster, whose blocks add their sums in rank order through shared memory.
// - Rings are small enough that the next kernel's blocks fit beside this one's. They fill theirs
//   with a packed weight while they wait for their activations.
#include "cuda/hopper/decode_config.h"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/kernels.h"
#include "cuda/matmul/block_scales.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/tensor_map.h"

namespace tightbit::cuda {
namespace {

using decode::kMaxChannels;
using decode::kMaxStages;

constexpr int kMaxThreads = kMaxChannels / kGroupRows * kGroupThreads + kWarpSize;

struct Params {
  CUtensorMap w;
  CUtensorMap x;
  Matmul product;
  MatmulConfig config;
  int token_tiles;
  /// The ring's memory, which the sums take over at the end.
  int ring_bytes;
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
  using Total = typename Math::Total;
  static constexpr int kSums = Tokens / 2;

  TB_DEVICE DecodeBlock(const Params& params, uint8_t* memory)
      : p_(params),
        product_(params.product),
        memory_(memory),
        control_(*reinterpret_cast<Control<Tokens>*>(memory + params.ring_bytes)),
        split_(ptx::cluster_rank()),
        depth_(product_.k, split_, p_.config.splits),
        scaled_(Math::kInBlocks && product_.has_block_scales()) {
    const uint32_t index = blockIdx.x / p_.config.splits;
    tile_ = {static_cast<int>(index % p_.token_tiles) * Tokens,
             static_cast<int>(index / p_.token_tiles) * p_.config.channels, Tokens,
             p_.config.channels};
  }

  TB_DEVICE void run() {
    const int warp = warp_index();
    const int summing_warps = tile_.channels / kWarpRows;
    const bool is_loader = warp == summing_warps;
    if (is_loader) prepare_ring(summing_warps);
    __syncthreads();

    Total totals[kSums] = {};
    if (is_loader) {
      load();
    } else {
      sum(warp, totals);
    }

    const SumTile<Total> sums(memory_, tile_);
    __syncthreads();
    if (!is_loader) sums.put(totals, 0, warp * kWarpRows);
    finish(sums);
  }

 private:
  static constexpr int kTokenTileBytes = Tokens * kRowBytes;
  static constexpr int kPartsInFlight = 3;

  [[nodiscard]] TB_DEVICE int stage_bytes() const {
    return tile_.channels * kRowBytes + Math::kActivationBytes * kTokenTileBytes;
  }
  [[nodiscard]] TB_DEVICE SharedAddress w_tile(int stage) const {
    return ptx::shared_address(memory_) + stage * stage_bytes();
  }
  [[nodiscard]] TB_DEVICE SharedAddress x_tile(int stage, int part) const {
    return w_tile(stage) + tile_.channels * kRowBytes + part * kTokenTileBytes;
  }
  [[nodiscard]] TB_DEVICE float* scales(int stage) const {
    return reinterpret_cast<float*>(&control_ + 1) + stage * (tile_.channels + Tokens);
  }

  TB_DEVICE void prepare_ring(int summing_warps) const {
    const int lane = lane_index();
    if (lane == 0) ptx::prefetch_map(p_.w);
    if (lane == 1) ptx::prefetch_map(p_.x);
    if (lane < p_.config.stages) {
      control_.full[lane].init(scaled_ ? 1 + kWarpSize : 1);
      control_.empty[lane].init(summing_warps);
    }
    ptx::publish_barriers();
  }

  TB_DEVICE void load() const {
    const int stages = p_.config.stages;
    const uint64_t read_once = ptx::evict_first();
    const auto load_weight = [&](int block, int stage) {
      if (!ptx::elect_one()) return;
      const ptx::BoxOrigin at{(depth_.first + block) * kDepthBlock, tile_.first_channel};
      control_.full[stage].arrive_expecting(stage_bytes());
      if (p_.token_tiles == 1) {
        ptx::load_box(w_tile(stage), p_.w, at, control_.full[stage], read_once);
      } else {
        ptx::load_box(w_tile(stage), p_.w, at, control_.full[stage]);
      }
    };

    const int early_blocks = product_.weight_is_packed ? min(stages, depth_.count) : 0;
    for (int block = 0; block < early_blocks; ++block) load_weight(block, block);
    const BlockScaleLoader<kWarpSize, kMaxChannels + Tokens> scale_loader(product_, tile_);
    if (scaled_) {
      for (int stage = 0; stage < stages; ++stage) scale_loader.fill_absent(scales(stage));
      __threadfence_block();
    }
    ptx::wait_for_predecessor();

    RingCursor ring;
    for (int block = 0; block < depth_.count; ++block, ring.advance(stages)) {
      ptx::Barrier& full = control_.full[ring.stage];
      if (block >= early_blocks) {
        control_.empty[ring.stage].wait(ring.empty_parity());
        load_weight(block, ring.stage);
      }
      if (ptx::elect_one()) {
#pragma unroll
        for (int part = 0; part < Math::kActivationBytes; ++part) {
          const int byte = ((depth_.first + block) * Math::kActivationBytes + part) * kRowBytes;
          ptx::load_box(x_tile(ring.stage, part), p_.x, {byte, tile_.first_token}, full);
        }
      }
      if (scaled_) {
        scale_loader.start_copies(product_, depth_.first + block, scales(ring.stage));
        full.arrive_after_copies();
      }
    }
    // The successor's first loads now queue behind our last, and keep the memory busy while we
    // finish. Any sooner, and its ring would be full by then.
    ptx::release_successor();
  }

  TB_DEVICE void sum(int warp, Total (&totals)[kSums]) const {
    ptx::wait_for_predecessor();
    control_.terms.fetch(product_, tile_, threadIdx.x, blockDim.x - kWarpSize);
    WeightDecoder decoder;
    if constexpr (Math::kDecodesWeight) {
      decoder = WeightDecoder(product_, tile_.first_channel + warp * kWarpRows);
    }

    RingCursor ring;
    for (int block = 0; block < depth_.count; ++block, ring.advance(p_.config.stages)) {
      control_.full[ring.stage].wait(ring.full_parity());
      if constexpr (Math::kInBlocks) {
        typename Math::Partial partials[kSums];
        multiply(warp, decoder, ring.stage, partials, /*accumulate=*/false);
        if (scaled_) {
          const float* stage_scales = scales(ring.stage);
          add_scaled(totals, partials, stage_scales + warp * kWarpRows,
                     stage_scales + tile_.channels);
        } else {
#pragma unroll
          for (int i = 0; i < kSums; ++i) totals[i] += static_cast<float>(partials[i]);
        }
      } else {
        multiply(warp, decoder, ring.stage, totals, /*accumulate=*/true);
      }
      __syncwarp();
      if (lane_index() == 0) control_.empty[ring.stage].arrive();
    }
  }

  TB_DEVICE void multiply(int warp, const WeightDecoder& decoder, int stage,
                          typename Math::Partial (&sums)[kSums], bool accumulate) const {
    using Element = typename Math::Element;
    if constexpr (Math::kDecodesWeight) {
      const SharedAddress rows = w_tile(stage) + warp * kWarpRows * kRowBytes;
#pragma unroll 1
      for (int part = 0; part < Math::kActivationBytes; ++part) {
        uint32_t weights[kSteps][4];
        decoder.decode<Element, kRowBytes>(product_.w.format, rows, part, weights);
        start_product<Element>(sums, weights, x_tile(stage, part), accumulate || part > 0);
        await_products(sums);
      }
    } else {
      const SharedAddress rows = w_tile(stage) + warp / kGroupWarps * kGroupRows * kRowBytes;
      start_product<Element>(sums, rows, x_tile(stage, 0), accumulate);
      await_products(sums);
    }
  }

  /// Each block of the cluster finishes its share of the tile.
  TB_DEVICE void finish(const SumTile<Total>& sums) const {
    const int splits = p_.config.splits;
    if (splits == 1) {
      __syncthreads();
    } else {
      ptx::sync_cluster();
    }
    const int thread = (threadIdx.x / kWarpSize * splits + split_) * kWarpSize + lane_index();
    for_each_quad(product_, tile_, thread, splits * blockDim.x, [&](int token, int channel) {
      const SharedAddress address = ptx::shared_address(&sums.quad(token, channel));
      const auto part = [&](int rank) {
        return __builtin_bit_cast(Quad<Total>,
                                  ptx::load_from_cluster(ptx::in_block(address, rank)));
      };
      Quad<Total> total = part(0);
#pragma unroll 1
      for (int rank = 1; rank < splits; rank += kPartsInFlight) {
        Quad<Total> parts[kPartsInFlight] = {};
#pragma unroll
        for (int i = 0; i < kPartsInFlight; ++i) {
          if (rank + i < splits) parts[i] = part(rank + i);
        }
#pragma unroll
        for (const Quad<Total>& next : parts) total.add(next);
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
__global__ void __launch_bounds__(kMaxThreads, Tokens <= 16 ? 4 : 2)
    hopper_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  DecodeBlock<Math, Tokens>(params, memory).run();
}

template <class Math, int Tokens>
void launch_tiles(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  const int channels = config.channels;
  const int ring_bytes = config.stages * decode::stage_bytes(config, Math::kActivationBytes);
  const Params params{
      .w = tensor_map(product.w, product.n, product.k, {channels, kRowBytes}),
      .x = tensor_map(product.x, product.m, product.k, {Tokens, kRowBytes}),
      .product = product,
      .config = config,
      .token_tiles = static_cast<int>(ceil_div(product.m, Tokens)),
      .ring_bytes = max_of(ring_bytes, SumTile<float>::bytes(Tokens, channels)),
  };
  const int scales = product.has_block_scales() ? config.stages * (channels + Tokens) : 0;
  const Grid grid{
      .blocks = ceil_div(product.n, channels) * params.token_tiles * config.splits,
      .threads = channels / kGroupRows * kGroupThreads + kWarpSize,
      .shared_bytes =
          static_cast<int>(params.ring_bytes + sizeof(Control<Tokens>) + scales * sizeof(float)),
      .cluster = config.splits,
  };
  launch<hopper_decode<Math, Tokens>>(grid, params, queue);
}

template <class Element>
void launch_decode(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  visit_size<8, 16, 32, 64>(config.tokens, [&](auto tokens) {
    // Promotion costs little at these sizes, so only exact integer sums go without it.
    if constexpr (std::is_same_v<Element, Int8>) {
      if (product.has_integer_sums()) {
        return launch_tiles<Arithmetic<Int8, false>, tokens.value>(product, config, queue);
      }
    }
    launch_tiles<Arithmetic<Element, true>, tokens.value>(product, config, queue);
  });
}

}  // namespace

constinit const MatmulKernel kHopperDecode8Bit{
    .name = "hopper_decode_8bit",
    .purpose = "streams the weight through the 8-bit tensor cores, splitting K within a cluster",
    .row_alignment = kTensorMapAlignment,
    .accepts =
        [](const Matmul& product, const Target& target) {
          return target.level == kHopper && is_hopper_8bit_pair(product);
        },
    .choose = decode::choose<1>,
    .candidates = decode::candidates<1>,
    .launch =
        [](const Matmul& product, const MatmulConfig& config, std::byte*, const Queue& queue) {
          visit_8bit(product, [&]<class Element>(Element) {
            launch_decode<Element>(product, config, queue);
          });
        },
};

constinit const MatmulKernel kHopperDecode16Bit{
    .name = "hopper_decode_16bit",
    .purpose = "streams the weight and decodes it in registers, splitting K within a cluster",
    .row_alignment = kTensorMapAlignment,
    .widen_activations_to = DType::float16,
    .accepts =
        [](const Matmul& product, const Target& target) {
          return target.level == kHopper && is_16bit_pair(product);
        },
    .choose = decode::choose<2>,
    .candidates = decode::candidates<2>,
    .launch =
        [](const Matmul& product, const MatmulConfig& config, std::byte*, const Queue& queue) {
          visit_16bit(product, [&]<class Element>(Element) {
            launch_decode<Element>(product, config, queue);
          });
        },
};

}  // namespace tightbit::cuda
