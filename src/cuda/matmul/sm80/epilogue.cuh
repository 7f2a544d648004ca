// Adding up a tile's slices or parts in order, and writing its outputs. Accumulators keep the MMA's
// layout throughout: a lane has a Quad of each fragment of 16 channels by 8 tokens.
#pragma once

#include "cuda/matmul/common/fragment_stores.cuh"
#include "cuda/matmul/sm80/params.cuh"

namespace tightbit::cuda::mma {

// These two are out of line, as a short kernel's time goes on fetching its prologue.
__device__ __noinline__ inline float factor_of_any_table(const Operand& operand, int row) {
  return operand.factor(row);
}

__device__ __noinline__ inline float bias_of(const Matmul& product, int channel) {
  return product.bias.at(channel);
}

/// For the whole CTA. Unlike `fetch`, it does not wait for `cp.async`, and so for the first stages.
/// `own` is the product with this CTA's weight.
template <class Operands>
TB_DEVICE void start_operands(const Params& p, const Matmul& own, const Work& work,
                              Operands& operands) {
  const auto start_factor = [](const Operand& usual, const Operand& of_group,
                               const FactorTable& simple, int64_t bytes, int row, float& to) {
    if (simple.data != nullptr) {
      ptx::cp_async(&to, simple.data + bytes / kFactorBytes + row * simple.stride);
    } else if (__builtin_expect(usual.row_scale.present() || usual.global_scale.present(), 0)) {
      to = factor_of_any_table(of_group, row);
    } else {
      to = 1.0F;
    }
  };
  const Tile& tile = work.tile;
  if (const auto i = static_cast<int>(threadIdx.x); i < tile.channels) {
    const int channel = min(tile.first_channel + i, static_cast<int>(p.product.n) - 1);
    start_factor(p.product.w, own.w, p.w_factors, work.weight_offset, channel,
                 operands.channel_factor[i]);
    operands.bias[i] = p.product.bias.data == nullptr ? -0.0F : bias_of(own, channel);
  }
  if (p.product.quantization.is_pending) return;
  // The last warps take the tokens, as the first had the channels.
#pragma unroll 1
  for (int i = blockDim.x - 1 - threadIdx.x; i < tile.tokens; i += blockDim.x)
    start_factor(p.product.x, p.product.x, p.x_factors, 0,
                 tile.first_token + min(i, work.tokens - 1), operands.token_factor[i]);
}

/// Where this lane's terms of each fragment lie, in Quads.
template <class Acc, int Strips>
struct FragmentSums {
  using Sums = Quad<Acc>[Strips];

  /// Of fragment zero.
  const Quad<Acc>* terms;
  int count;
  int term_stride;
  int fragment_stride;

  template <int TermsAtOnce>
  TB_DEVICE void add_up(int fragment, Sums& sums) const {
    const Quad<Acc>* term = terms + fragment * fragment_stride;
    const auto load = [&](Sums& to) {
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) to[strip] = term[strip * kWarpSize];
      term += term_stride;
    };
    load(sums);
#pragma unroll 1
    for (int left = count - 1; left > 0; left -= TermsAtOnce) {
      Sums loaded[TermsAtOnce];
#pragma unroll
      for (int i = 0; i < TermsAtOnce; ++i) {
        if (i == 0 || i < left) load(loaded[i]);
      }
#pragma unroll
      for (int i = 0; i < TermsAtOnce * Strips; ++i) {
        if (i < Strips || i / Strips < left) sums[i % Strips].add(loaded[i / Strips][i % Strips]);
      }
    }
  }
};

/// Where a warp's strips go. `channel` is their first among the `operands`.
template <class Operands>
struct StripOutputs {
  const Matmul& product;
  Destination to;
  FragmentCorner corner;
  const Operands& operands;
  int channel;
  bool stores_quads;

  /// `for_each(use)` calls `use(fragment, sums)`.
  template <class Acc, int Strips, class ForEach>
  TB_DEVICE void write(const ForEach& for_each) const {
    using Sums = Quad<Acc>[Strips];
    const auto widened = [](const Quad<Acc>& sum) {
      return Quad<float>{static_cast<float>(sum.acc[0]), static_cast<float>(sum.acc[1]),
                         static_cast<float>(sum.acc[2]), static_cast<float>(sum.acc[3])};
    };
    if (__builtin_expect(stores_quads, 1)) {
      constexpr int kLast = (Strips - 1) * kStripChannels;
      const ChannelOperands of_channels[2] = {{operands, channel}, {operands, channel + kLast}};
      const QuadStores stores[2] = {{to, corner}, {to, {corner.token, corner.channel + kLast}}};
      return for_each([&](int fragment, const Sums& sums) {
        const int token = fragment * kFragmentTokens;
        uint2 quads[Strips];
#pragma unroll
        for (int i = 0; i < Strips; ++i)
          quads[i] = stores[i].transposed(
              of_channels[i].apply(widened(sums[i]), operands.token_factor + token));
#pragma unroll
        for (int i = 0; i < Strips; ++i) stores[i].store(quads[i], token);
      });
    }
    for_each([&](int fragment, const Sums& sums) {
      const int token = fragment * kFragmentTokens;
      Quad<Acc> sum = sums[0];
#pragma unroll 1
      for (int moved = 0; moved < Strips * kStripChannels; moved += kStripChannels) {
        const FragmentCorner own{corner.token + token, corner.channel + moved};
        Quad<float> values = widened(sum);
        if constexpr (std::is_integral_v<Acc>) {
          if (product.has_zero_points()) values = fragment_without_zero_points(product, sum, own);
        }
        ElementStores(to, own).store(
            ChannelOperands(operands, channel + moved).apply(values, operands.token_factor + token),
            0);
        sum = sums[Strips - 1];
      }
    });
  }
};

/// The workspace is [part][fragment][strip][lane]. This is the lane's Quad in fragment zero.
template <class Acc>
TB_DEVICE Quad<Acc>* part_of(const Params& p, int part, int strip) {
  const int64_t part_quads = p.config.tokens * p.config.channels / kQuadChannels;
  return static_cast<Quad<Acc>*>(p.parts) + part * part_quads + strip * kWarpSize + lane_index();
}

/// From one fragment of a part to the next.
TB_DEVICE int part_fragment_quads(const Params& p) {
  return p.config.channels * (kFragmentTokens / kQuadChannels);
}

/// For the whole CTA. The accumulators go through shared memory as [fragment][warp][strip][lane],
/// and the slices deal out the fragments.
template <class Acc, int Strips, int Count, class Restore>
TB_DEVICE void finish_tile(const Params& p, const Work& work, const WarpRole& role, uint8_t* memory,
                           Acc (&acc)[Strips][Count], const Restore& restore) {
  constexpr int kAtOnce = min_of(Count / 4, kStagedTokens / kFragmentTokens);
  constexpr int kWarpQuads = Strips * kWarpSize;
  Control& control = *reinterpret_cast<Control*>(memory);
  const int fragments = (work.tokens + kFragmentTokens - 1U) / kFragmentTokens;
  const int stride = static_cast<int>(blockDim.x) * Strips;
  auto* staged = reinterpret_cast<Quad<Acc>*>(memory + kControlBytes) + lane_index();
  Output out = p.product.out;
  if (p.is_grouped()) out.data = control.product.out.data;
  const int channel = role.rank * Strips * kStripChannels;
  const StripOutputs<decltype(control.operands)> outputs{
      p.is_grouped() ? control.product : p.product,
      {out, work.tile.first_token + work.tokens, static_cast<int>(p.product.n)},
      {work.tile.first_token, work.tile.first_channel + channel},
      control.operands,
      channel,
      p.stores_quads};

  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
#pragma unroll 1
  for (int first = 0;; first += kAtOnce) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAtOnce * Strips; ++i) {
      const Acc* own = acc[i % Strips] + i / Strips * 4;
      if (i < Strips || first + i / Strips < fragments) {
        staged[i / Strips * stride + role.warp * kWarpQuads + i % Strips * kWarpSize] = {
            own[0], own[1], own[2], own[3]};
      }
    }
    __syncthreads();
    const FragmentSums<Acc, Strips> slices{
        .terms = staged + role.rank * kWarpQuads - first * stride,
        .count = p.layout.k_slices,
        .term_stride = static_cast<int>(p.layout.channel_warps.value()) * kWarpQuads,
        .fragment_stride = stride};
    const auto for_each = [&](const auto& use) {
#pragma unroll 1
      for (int fragment = first + role.slice; fragment < min(first + kAtOnce, fragments);
           fragment += p.layout.k_slices) {
        Quad<Acc> sums[Strips];
        slices.template add_up<4 / Strips>(fragment, sums);
        restore(sums);
        use(fragment, sums);
      }
    };
    if (work.part < 0) {
      outputs.template write<Acc, Strips>(for_each);
    } else {
      Quad<Acc>* part = part_of<Acc>(p, work.part, role.rank * Strips);
      for_each([&](int fragment, const Quad<Acc>(&added)[Strips]) {
#pragma unroll
        for (int strip = 0; strip < Strips; ++strip)
          part[fragment * part_fragment_quads(p) + strip * kWarpSize] = added[strip];
      });
    }
    if (first + kAtOnce >= min(fragments, Count / 4)) return;
#pragma unroll
    for (int i = 4 * kAtOnce * Strips; i < Count * Strips; ++i)
      acc[i % Strips][i / Strips - 4 * kAtOnce] = acc[i % Strips][i / Strips];
  }
}

}  // namespace tightbit::cuda::mma
