// Adding up a tile's slices or parts in order, and writing its outputs. Accumulators keep the MMA's
// layout throughout: a lane has a Quad of each fragment of 16 channels by 8 tokens.
#pragma once

#include "cuda/matmul/common/fragment_stores.cuh"
#include "cuda/matmul/sm80/params.cuh"

namespace tightbit::cuda::mma {

/// For the whole CTA. Unlike `fetch`, it does not wait for `cp.async`, and so for the first stages.
template <class Operands>
TB_DEVICE void start_operands(const Matmul& product, const Tile& tile, Operands& operands) {
  const auto thread = static_cast<int>(threadIdx.x);
  operands.fetch_of_weight(product, tile, thread, blockDim.x);
  if (thread < tile.channels)
    operands.bias[thread] =
        product.bias.at(min_of<int64_t>(tile.first_channel + thread, product.n - 1));
  if (product.quantization.is_pending) return;
#pragma unroll 1
  for (int i = thread; i < tile.tokens; i += blockDim.x)
    operands.token_factor[i] =
        product.x.factor(min_of<int64_t>(tile.first_token + i, product.m - 1));
}

/// The fragments of one strip that a warp adds up, and this lane's terms of the first.
template <class Acc>
struct FragmentSums {
  int first;
  int step;
  int end;
  const Quad<Acc>* terms;
  int count;
  /// From one term to the next, in Quads.
  int stride;

  /// Calls `use(fragment, sum)`. Within a batch, fragments beyond the end repeat the last.
  template <int Batch, int TermsAtOnce, class Use>
  TB_DEVICE void for_each(const Use& use) const {
#pragma unroll 1
    for (int start = first; start < end; start += Batch * step) {
      Quad<Acc> sums[Batch];
      const auto term = [&](int i, int index) {
        return terms[min(start + i * step, end - 1) * kWarpSize + index * stride];
      };
#pragma unroll
      for (int i = 0; i < Batch; ++i) sums[i] = term(i, 0);
#pragma unroll TermsAtOnce
      for (int index = 1; index < count; ++index) {
#pragma unroll
        for (int i = 0; i < Batch; ++i) sums[i].add(term(i, index));
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) use(start + i * step, sums[i]);
    }
  }
};

/// `channel` is the strip's first among the `operands`.
template <int Batch, int TermsAtOnce, class Acc, class Operands>
TB_DEVICE void write_strip(const FragmentSums<Acc>& sums, const Matmul& product,
                           const Destination& to, FragmentCorner corner, const Operands& operands,
                           int channel, bool stores_quads) {
  const ChannelOperands of_channels(operands, channel);
  const auto finished = [&](int fragment, const Quad<float>& values) {
    return of_channels.apply(values,
                             operands.token_factor + min(fragment, sums.end - 1) * kFragmentTokens);
  };
  const auto widened = [](const Quad<Acc>& sum) {
    return Quad<float>{static_cast<float>(sum.acc[0]), static_cast<float>(sum.acc[1]),
                       static_cast<float>(sum.acc[2]), static_cast<float>(sum.acc[3])};
  };
  if (stores_quads) {
    const QuadStores stores(to, corner);
    return sums.template for_each<Batch, TermsAtOnce>([&](int fragment, const Quad<Acc>& sum) {
      stores.store(finished(fragment, widened(sum)), fragment * kFragmentTokens);
    });
  }
  const ElementStores stores(to, corner);
  sums.template for_each<1, 1>([&](int fragment, const Quad<Acc>& sum) {
    const int token = fragment * kFragmentTokens;
    Quad<float> values = widened(sum);
    if constexpr (std::is_integral_v<Acc>) {
      if (product.has_zero_points())
        values = fragment_without_zero_points(product, sum, {corner.token + token, corner.channel});
    }
    stores.store(finished(fragment, values), token);
  });
}

/// This lane's Quad of a strip's first fragment, in the workspace.
template <class Acc>
TB_DEVICE Quad<Acc>* part_of(const Params& p, int part, int strip) {
  const int64_t strips = int64_t{part} * (p.config.channels / kStripChannels) + strip;
  return static_cast<Quad<Acc>*>(p.parts) +
         strips * (p.config.tokens / kFragmentTokens * kWarpSize) + lane_index();
}

/// For the whole CTA. A strip of each warp at a time goes through shared memory, where the slices
/// deal out its fragments.
template <class Acc, int Strips, int Count>
TB_DEVICE void finish_tile(const Params& p, const Work& work, const WarpRole& role, uint8_t* memory,
                           Acc (&acc)[Strips][Count]) {
  constexpr int kBatch = Count > 16 ? 4 : 1;
  constexpr int kTermsAtOnce = 4 / kBatch;
  Control& control = *reinterpret_cast<Control*>(memory);
  const Matmul& product = p.is_grouped() ? control.product : p.product;
  const int fragments =
      static_cast<int>(ceil_div(static_cast<uint32_t>(work.tokens), kFragmentTokens));
  auto* staged = reinterpret_cast<Quad<Acc>*>(memory + kControlBytes) + lane_index();
  const FragmentSums<Acc> sums{
      role.slice,        p.layout.k_slices,
      fragments,         staged + role.rank * fragments * kWarpSize,
      p.layout.k_slices, static_cast<int>(p.layout.channel_warps.value()) * fragments * kWarpSize};
  Output out = p.product.out;
  if (p.is_grouped()) out.data = control.product.out.data;
  const Destination to{out, work.tile.first_token + work.tokens, static_cast<int>(p.product.n)};

  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
#pragma unroll 1
  for (int strip = role.rank * Strips; strip < (role.rank + 1) * Strips; ++strip) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      if (i / 4 < fragments) {
        staged[(role.warp * fragments + i / 4) * kWarpSize] = {acc[0][i], acc[0][i + 1],
                                                               acc[0][i + 2], acc[0][i + 3]};
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[0][i] = acc[Strips - 1][i];
    __syncthreads();
    if (work.part < 0) {
      const int channel = strip * kStripChannels;
      write_strip<kBatch, kTermsAtOnce>(sums, product, to,
                                        {work.tile.first_token, work.tile.first_channel + channel},
                                        control.operands, channel, p.stores_quads);
    } else {
      Quad<Acc>* part = part_of<Acc>(p, work.part, strip);
      sums.template for_each<kBatch, kTermsAtOnce>([&](int fragment, const Quad<Acc>& sum) {
        if (fragment < fragments) part[fragment * kWarpSize] = sum;
      });
    }
  }
}

}  // namespace tightbit::cuda::mma
