// The prefill microkernel for GGUF's blocks on `smmla`, with the sums of gguf_sdot.h. The float
// accumulators keep the instruction's order of lanes until the chunk ends.
#pragma once

#include "cpu/simd/matmul/signed/gguf_sdot.h"
#include "cpu/simd/matmul/signed/pairs.h"

namespace tightbit::cpu {

/// Writes signed levels, two steps at a time.
template <class Isa, class F>
void expand_gguf_to_pairs(const GgufChunk& chunk, uint8_t* out) {
  using Dot = SignedDot<Isa, false>;
  using SubBlock = DirectSubBlock<Dot, F>;
  const GgufChunk w = chunk;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    read_scales<Dot, F>(chunk, channel);
    const uint8_t* panel = first_run(w.panels, channel);
    uint8_t* to = out + channel / kPanelChannels * SubBlock::Traits::kExpandedPanelBytes +
                  paired_offset(channel);
    TB_NO_UNROLL
    for (int sub_block = 0; sub_block < w.sub_blocks; ++sub_block) {
      const SubBlock reader(sub_block);
      TB_UNROLL
      for (int run = 0; run < kSubBlockRuns; run += 2, to += kStepPairBytes)
        store_channel_pairs<Isa>(to, reader.run(panel, run), reader.run(panel, run + 1));
    }
  }
}

/// A micro-tile's activations, and their scales in the order of an accumulator's lanes.
template <class Traits, int Tokens>
struct ScaledTokenPairs
    : TokenPairs<typename Traits::Isa, Tokens, kChunkSubBlocks * kSubBlockRuns> {
  using Isa = typename Traits::Isa;
  using Floats = typename Isa::Floats;
  using Base = TokenPairs<Isa, Tokens, kChunkSubBlocks * kSubBlockRuns>;

  TB_INLINE explicit ScaledTokenPairs(const GgufMicroTile& tile)
      : Base(tile.x + sizeof(TokenHeader), Traits::kTokenBytes, tile.w.sub_blocks * kSubBlockRuns) {
    for (int sub_block = 0; sub_block < tile.w.sub_blocks; ++sub_block) {
      const auto scale_of = [&](int token) TB_INLINE_LAMBDA {
        const uint8_t* header = tile.x + token * Traits::kTokenBytes;
        return splat<Floats>(reinterpret_cast<const TokenHeader*>(header)->scales[sub_block]);
      };
      TB_UNROLL
      for (int pair = 0; pair < Base::kPairs; ++pair) {
        scales[sub_block][pair] =
            Isa::join_halves(scale_of(2 * pair), scale_of(partner_in<Tokens>(pair)), 0);
      }
    }
  }

  Floats scales[kChunkSubBlocks][Base::kPairs];
};

inline constexpr int kMmlaStripChannels = 8;

template <class Traits, int Tokens>
TB_INLINE void multiply_mmla_strip(const GgufMicroTile& tile, int channel,
                                   const ScaledTokenPairs<Traits, Tokens>& x) {
  using Isa = typename Traits::Isa;
  using Floats = typename Isa::Floats;
  constexpr int kPairs = ceil_div(Tokens, 2);
  constexpr int kVectors = kMmlaStripChannels / 2;
  constexpr int kSlicePairs = kSubBlockRuns / 2 / Traits::kSubBlockSlices;
  float* const totals = tile.acc + channel;
  const auto total = [&](int token, int v) TB_INLINE_LAMBDA {
    return totals + token * kGroupChannels + v / 2 * Isa::kLanes;
  };

  Floats out[kPairs][kVectors];
  TB_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    TB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      out[pair][v] = Isa::join_halves(load<Floats>(total(2 * pair, v)),
                                      load<Floats>(total(partner_in<Tokens>(pair), v)), v % 2);
    }
  }

  const uint8_t* weights = tile.w.panels[channel / kPanelChannels] + paired_offset(channel);
  const auto* steps = x.steps;
  const auto* multipliers = tile.w.scales->multipliers;
  const int64_t slices = tile.w.sub_blocks * Traits::kSubBlockSlices;
  TB_NO_UNROLL
  for (int64_t slice = 0; slice < slices; ++slice) {
    typename Isa::Ints acc[kPairs][kVectors] = {};
    TB_UNROLL
    for (int i = 0; i < kSlicePairs; ++i, weights += kStepPairBytes)
      add_step_pair<Isa>(acc, weights, *steps++);
    TB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto both = load<uint64_t>(&multipliers[slice][channel + 2 * v]);
      const auto multiplier = as<Floats>(splat<typename Isa::Longs>(both));
      TB_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        out[pair][v] = Isa::fma(to_floats<Isa>(acc[pair][v]) * multiplier,
                                x.scales[slice / Traits::kSubBlockSlices][pair], out[pair][v]);
      }
    }
  }

  TB_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    TB_UNROLL
    for (int v = 0; v < kVectors; v += 2)
      store(total(t, v), Isa::join_halves(out[t / 2][v], out[t / 2][v + 1], t % 2));
  }
}

/// Reads what `expand_gguf_to_pairs` wrote.
template <class Traits, int Tokens>
void gguf_mmla_microkernel(const GgufMicroTile& tile) {
  const ScaledTokenPairs<Traits, Tokens> x(tile);
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += kMmlaStripChannels) {
    prefetch_share<kMmlaStripChannels, Tokens * Traits::kTokenBytes>(tile, channel);
    multiply_mmla_strip(tile, channel, x);
  }
  if (tile.offset_groups > 0) add_offsets<typename Traits::Isa, Tokens, Traits::kTokenBytes>(tile);
}

}  // namespace tightbit::cpu
