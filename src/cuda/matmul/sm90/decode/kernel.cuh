// The decode kernel: out[M, N] = x[M, K] * w[N, K].T for few tokens (an LLM's decode phase), on
// `wgmma` and TMA.
//
// The time goes to reading the weight, so the aim is to have loads in flight on every SM from the
// first microsecond to the last. A CTA computes one tile of 8 to 192 tokens by 64 to 256 channels
// (rows of w), and exits. The operands are swapped: channels take `wgmma`'s M, which is fixed at
// 64, and tokens its N, which steps by 8.
//
//   producer.cuh         shared_storage.cuh                consumer.cuh: 1 to 4 warpgroups
//
//   weight warp --TMA--> stages of one K tile of 128 --full--> dequantize w in registers (not W8A8)
//   x warp      --TMA--> stages of one K tile       <-empty-- wgmma into accumulators
//                                                                    |
//                        epilogue.cuh: add the parts in order, apply scales and bias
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
// With fused activation quantization (`Input::quantizer`), x arrives in fp16 or bf16. The consumers
// quantize a chunk of K tiles into shared memory and then run its MMAs, so TMA carries
// only the weight: see quantizer.cuh. A cluster may then hold several tiles of channels, to share
// the search for each token's amax.
//
// For a few tokens by a stack of experts, the tensor maps have one more axis. A CTA first finds its
// group (group_tiles.cuh), and may apply the activation to its outputs. A cluster then holds a tile
// of the gate and the matching one of the up projection. For the second product it may hold all the
// experts of one token, and add them up.
//
// For `fused_linear` the grid covers up to three weights, side by side or gated in the same way,
// and the epilogue adds the residual. The consumers may normalize x themselves: see norm.cuh.
//
// config.cpp chooses the tile, the splits and the stages, and launch.cuh lays out shared memory.
#pragma once

#include "cuda/matmul/sm90/decode/consumer.cuh"
#include "cuda/matmul/sm90/decode/producer.cuh"

namespace tightbit::cuda::decode {

/// Ends with no barrier. A warp initializes one mbarrier at a time, so all take a share.
template <class Traits, int Tokens, Input I>
TB_DEVICE void prepare_shared(const Params& p, const Operands& given, uint8_t* memory) {
  auto& control = *reinterpret_cast<Control<Traits::kScheme, Tokens>*>(memory + p.control_offset);
  const int warp = warp_index();
  const int consumer_warps = p.config.warpgroups * kWarpgroupWarps;
  // With block scales, each lane that copies or reads them is counted.
  const int lanes = Traits::kPromotes && p.scaled ? kWarpSize : 0;
  if (ptx::elect_one()) {
    if (warp == consumer_warps) {
      given.w.prefetch_tensor_maps();
    } else if (warp > consumer_warps) {
      if (p.x_bytes > 0) ptx::prefetch_tensor_map(p.x);
      const int warps = 1 + (p.reduction.is_direct ? 0 : consumer_warps);
      control.epilogue_ready.init(1 + warps * kWarpSize);
      control.operands_ready.init(kWarpSize);
    } else {
#pragma unroll 1
      for (int stage = warp; stage < p.pipelines.w.stages; stage += consumer_warps) {
        control.full[stage].init(kProducerWarps + lanes);
        control.empty[stage].init(p.row_warps.value() * max(lanes, 1));
      }
    }
    ptx::fence_barrier_init();
  }
  if constexpr (I == Input::quantizer) clear_amax<Tokens>(p.quantizer, memory + p.own_x_offset);
  if constexpr (Traits::kScheme == Scheme::w4a8) {
    if (given.product.w.is<Nvfp4>()) control.tables.fill(threadIdx.x, blockDim.x);
  }
}

/// `of_decoder` is the CTA's product, wherever it is cheapest to keep.
template <class Cta>
TB_DEVICE void run(const Cta& cta, const Matmul& of_decoder) {
  const int warp = warp_index();
  if (warp >= cta.consumer_warps()) return Producer<Cta>(cta).run(warp == cta.consumer_warps());
  const int k_slice = cta.p.row_warps.divide(warp);
  const int row_warp = warp - k_slice * cta.p.row_warps.value();
  typename Cta::Accumulators acc = {};
  Consumer<Cta>(cta, row_warp * kWarpRows, k_slice).run(of_decoder, acc);
  Epilogue<Cta>(cta).run(acc, row_warp, k_slice);
}

template <class Traits, int Tokens, Input I>
__global__ void __maxnreg__(registers({Traits::kScheme, Tokens, Traits::kPromotes,
                                       I == Input::quantizer}))
    hopper_decode(const __grid_constant__ SingleParams p) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  const Operands& given = p.operands;
  prepare_shared<Traits, Tokens, I>(p, given, memory);
  const WorkTile work = p.scheduler.work(Tokens, p.config.channels, blockIdx.x);
  __syncthreads();
  run(Cta<Traits, Tokens, I, Mode::dense>{p, given, given.product, memory, work}, given.product);
}

template <class Traits, int Tokens, Input I>
__global__ void __maxnreg__(kGroupedRegisters)
    hopper_grouped_decode(const __grid_constant__ SingleParams p) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  const Operands& given = p.operands;
  prepare_shared<Traits, Tokens, I>(p, given, memory);
  Matmul& product = reinterpret_cast<TailStorage*>(memory + p.tail_offset)->product;
  const GroupWork work =
      start_group(given.product, p.scheduler, Tokens, p.config.channels, product);
  if (work.rows() == 0) return;
  // What a decoder takes from the parameters needs no register, unlike the shared copy.
  Matmul of_decoder = given.product;
  of_decoder.groups.select(work.of_group.group, of_decoder.w, of_decoder.bias);
  run(Cta<Traits, Tokens, I, Mode::grouped>{p, given, product, memory, work}, of_decoder);
}

template <class Traits, int Tokens, Input I>
__global__ void __maxnreg__(registers({Traits::kScheme, Tokens, Traits::kPromotes}))
    hopper_fused_decode(const __grid_constant__ FusedParams p) {
  extern __shared__ __align__(kTileAlignment) uint8_t memory[];
  WorkTile work = p.scheduler.work(Tokens, p.config.channels, blockIdx.x);
  int& channel = work.tile.first_channel;
  int index =
      int{channel >= p.members[1].first_in_grid} + int{channel >= p.members[2].first_in_grid};
  if (p.gating.has_halves()) {
    index = work.index % 2;
    channel = work.index / 2 * p.config.channels;
  }
  const FusedParams::Member& given = p.members[index];
  channel += given.first_channel - given.first_in_grid;
  prepare_shared<Traits, Tokens, I>(p, given, memory);
  __syncthreads();
  run(Cta<Traits, Tokens, I, Mode::fused>{p, given, given.product, memory, work}, given.product);
}

}  // namespace tightbit::cuda::decode
