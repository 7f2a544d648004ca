// out[M, N] = x[M, K] * w[N, K].T on any GPU from sm_80 on: multistage `cp.async` pipelines, and
// `mma.sync`. There is no warp specialization, so every warp both loads and multiplies.
//
// The operands are swapped: channels take the MMA's M of 16, and tokens its N of 8, so one mainloop
// serves one token or thousands. A warp has all the tile's tokens and 16 or 32 channels of its own,
// so no weight is decoded twice.
//
//                          channels
//                 warp 0   warp 1   warp 2
//   slice 0     | stages 0, 2, 4 ... of K  |     Each slice has its own pipeline and barrier.
//                 warp 3   warp 4   warp 5
//   slice 1     | stages 1, 3, 5 ... of K  |     epilogue.cuh adds them up in order.
//
// Few tokens get narrow tiles with many slices (sliced-K), which fill the GPU in one launch. Where
// that does not suffice, K is also cut among CTAs, and `add_parts` follows: see Schedule. No CTA
// waits for another. A grouped product runs the same kernel, and its CTAs first find their group.
#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul/common/group_tiles.cuh"
#include "cuda/matmul/sm80/epilogue.cuh"
#include "cuda/matmul/sm80/launch.cuh"
#include "cuda/matmul/sm80/mainloop.cuh"

namespace tightbit::cuda::mma {

/// `unit` is where the CTA has come to in its share of the tiles that are cut. It moves on.
TB_DEVICE Work next_work(const Params& p, Control& control, uint32_t& unit, uint32_t end) {
  const Schedule& schedule = p.schedule;
  const auto all_of_k =
      static_cast<int>((static_cast<uint32_t>(p.product.k) + kTileK - 1) / kTileK);
  Work work{.k_tiles = {0, all_of_k}, .part = -1};
  if (__builtin_expect(p.is_grouped(), 0)) {
    const GroupWork found =
        start_group(p.product, schedule.walk, p.config.tokens, p.config.channels, control.product);
    work.tile = found.tile;
    work.tokens = found.rows();
    work.weight_offset = found.of_group.group * p.product.groups.weight_bytes;
    return work;
  }
  uint32_t index = blockIdx.x;
  if (unit < end) {
    const uint32_t cut = schedule.span.divide(unit);
    const uint32_t first = unit - cut * schedule.span.value();
    const uint32_t count = min(schedule.span.value() - first, end - unit);
    index = schedule.whole_tiles + cut;
    work.k_tiles = {static_cast<int>(first), static_cast<int>(count)};
    work.part = static_cast<int>(blockIdx.x - schedule.whole_tiles + cut);
    unit += count;
  }
  work.tile = schedule.tile(p.config, index);
  work.tokens = min(p.config.tokens, static_cast<int>(p.product.m) - work.tile.first_token);
  return work;
}

template <class Traits, int Width>
__global__ void __launch_bounds__(kVariantOf<Traits, Width>.max_warps() * kWarpSize, 1)
    mma_tiles(const __grid_constant__ Params p) {
  extern __shared__ __align__(kRowBytes) uint8_t memory[];
  Control& control = *reinterpret_cast<Control*>(memory);
  const Schedule& schedule = p.schedule;
  const WarpRole role(p.layout);
  uint32_t unit = 0;
  uint32_t end = 0;
  if (blockIdx.x >= schedule.whole_tiles) {
    unit = (blockIdx.x - schedule.whole_tiles) * schedule.share.value();
    end = min(unit + schedule.share.value(), schedule.cut_tiles * schedule.span.value());
  }
#pragma unroll 1
  for (;; __syncthreads()) {
    const Work work = next_work(p, control, unit, end);
    if (work.tokens <= 0) return;
    typename Mainloop<Traits, Width>::Accumulators acc = {};
    Mainloop<Traits, Width> mainloop(p, work, role, memory);
    mainloop.run(acc);
    finish_tile(p, work, role, memory, acc, [&](auto& sums) { mainloop.restore(sums); });
    if (!kVariantOf<Traits, Width>.has_stream_k() || unit >= end) return;
  }
}

template <class Traits>
void launch_tiles(const Params& params, const Queue& queue) {
  const int width = variant_for(Traits::kScheme, params.product, params.config.tokens).width;
  visit_size<16, 32, 64, 128>(width, [&](auto size) {
    if constexpr (kVariantOf<Traits, size.value>.exists())
      launch<mma_tiles<Traits, size.value>>(grid_of(params), params, queue);
  });
  add_parts(params, std::is_integral_v<typename Traits::Accumulator>, queue);
}

/// For any of these types that `product` multiplies in.
template <Scheme S, class... Elements>
void launch_mma(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                const Queue& queue) {
  const Params params = params_of(S, product, config, scratch, queue.target);
  visit_element<S>(product, [&]<class Element>(Element) {
    if constexpr (sizeof...(Elements) == 0 || (std::is_same_v<Element, Elements> || ...))
      visit_traits<S, Element>(product,
                               [&]<class Traits>(Traits) { launch_tiles<Traits>(params, queue); });
  });
}

/// The table's row for one scheme, dense or grouped. W8A8 names its formats.
template <Scheme S, class... Formats>
constexpr MatmulKernel describe(const char* name, const char* purpose, Features needs = {}) {
  MatmulKernel kernel = describe_scheme<S>(name, purpose);
  kernel.needs = needs;
  kernel.accepts = [](const Matmul& product, const Target&) {
    return !product.is_empty() && scheme_accepts(S, product) &&
           (sizeof...(Formats) == 0 || (product.w.is<Formats>() || ...));
  };
  // For fewer tokens, packing a GGUF weight in each call does not pay. Hopper expands it instead.
  kernel.suits = [](const Matmul& product, const Target& target) {
    return S != Scheme::gguf || product.weight_is_packed ||
           ((product.m > 32 || target.batch_invariant) && !target.features.has(Feature::wgmma));
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return fastest(S, product, target).config;
  };
  kernel.candidates = [](const Matmul& product, const Target& target) {
    return candidates(S, product, target);
  };
  // A split that ignores M would have no bound on its workspace.
  kernel.pass_tokens = [](const Matmul&, const MatmulConfig& config, const Target& target) {
    return target.batch_invariant && config.split_k > 1 ? 1024 : int64_t{1} << 30;
  };
  kernel.scratch_bytes = [](const Matmul& product, const MatmulConfig& config,
                            const Target& target) {
    return scratch_bytes(S, product, config, target);
  };
  if (S == Scheme::w8a8) {
    kernel.quantizes_activations = [](const Matmul& product, const MatmulConfig& config,
                                      const Target& target) {
      return quantized_bytes(product, config, target) > 0;
    };
  }
  kernel.launch = launch_mma<S, Formats...>;
  return kernel;
}

constexpr MatmulKernel grouped(MatmulKernel kernel, const char* name) {
  kernel.name = name;
  kernel.purpose = "the mma.sync kernel, for each group's tokens";
  kernel.candidates = nullptr;
  kernel.quantizes_activations = nullptr;
  kernel.pass_tokens = nullptr;
  kernel.scratch_bytes = nullptr;
  return kernel;
}

}  // namespace tightbit::cuda::mma
