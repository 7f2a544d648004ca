// The prefill microkernel of microkernel.h on `smmla`, with the same sums. A strip is a panel.
#pragma once

#include "cpu/simd/matmul/microkernel.h"
#include "cpu/simd/matmul/signed/pairs.h"

namespace tightbit::cpu {

/// Whether each segment is whole pairs of steps. Any other chunk is left to `sdot`.
template <class Decode>
TB_INLINE bool has_whole_pairs(const WeightChunk& w) {
  return (w.runs | w.segment_runs) * Decode::kSteps % 2 == 0;
}

template <class Decode>
void expand_to_pairs(const WeightChunk& chunk, uint8_t* out) {
  using Isa = typename Decode::Isa;
  using Ints = typename Isa::Ints;
  constexpr int kPairLines = 2 / Decode::kSteps;
  if (!has_whole_pairs<Decode>(chunk)) return expand<Decode>(chunk, out);
  const Decode decode;
  const WeightChunk w = chunk;
  for (int panel = 0; panel < kGroupPanels; ++panel) {
    const uint8_t* from = w.panels[panel];
    uint8_t* to = out + panel * kExpandedPanelBytes;
    for (int line = 0; line < w.runs; line += kPairLines) {
      TB_UNROLL
      for (int channel = 0; channel < kPanelChannels; channel += Isa::kLanes) {
        const uint8_t* runs = from + channel * kRunBytes;
        store_channel_pairs<Isa>(
            to + paired_offset(channel), decode(load<Ints>(runs), 0),
            decode(load<Ints>(runs + (kPairLines - 1) * kLineBytes), Decode::kSteps - 1));
      }
      from += kPairLines * kLineBytes;
      to += kStepPairBytes;
    }
  }
}

template <class Decode, int Tokens>
TB_INLINE void multiply_panel(const MicroTile& tile, int panel,
                              const TokenPairs<typename Decode::Isa, Tokens, kChunkSteps>& x) {
  using Isa = typename Decode::Isa;
  using Ints = typename Isa::Ints;
  constexpr int kPairs = ceil_div(Tokens, 2);
  constexpr int kVectors = kPanelChannels / Isa::kLanes;
  // Each panel prefetches its share of the next micro-tile's activations.
  constexpr int kTokenShare = Tokens * kChunkRowBytes / kGroupPanels;

  const WeightChunk w = tile.w;
  const int64_t pace = tile.pace * 2 / Decode::kSteps;
  const int64_t segment_stride = tile.segment_stride;
  const int64_t segment_pairs = w.segment_runs * Decode::kSteps / 2;
  const uint8_t* const ahead = tile.ahead[panel];
  const uint8_t* const next_x = tile.x + Tokens * kChunkRowBytes;
  float* const out = static_cast<float*>(tile.acc) + panel * kPanelChannels;
  const TokenSegment* tokens = tile.segments;
  const uint8_t* weights = tile.w.panels[panel];
  const auto* steps = x.steps;
  const auto* const last = steps + w.runs * Decode::kSteps / 2;
  int64_t fetched = 0;
  int64_t fetched_x = panel * kTokenShare;
  for (int64_t entry = panel * kPanelChannels; steps != last; entry += kGroupChannels) {
    Ints acc[kPairs][2 * kVectors];
    TB_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      Ints start{};
      if constexpr (Decode::Dot::kIsUnsigned) {
        start = Isa::join_halves(splat<Ints>(tokens[2 * pair].start),
                                 splat<Ints>(tokens[partner_in<Tokens>(pair)].start), 0);
      }
      TB_UNROLL
      for (Ints& sum : acc[pair]) sum = start;
    }

    const auto* const end = steps + min_of<int64_t>(segment_pairs, last - steps);
    do {
      prefetch(ahead, fetched);
      prefetch(next_x, fetched_x);
      fetched += pace;
      fetched_x += kTokenShare * 2 / kChunkSteps;
      add_step_pair<Isa>(acc, weights, *steps);
      weights += kStepPairBytes;
    } while (++steps != end);

    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      Ints own[1][kVectors];
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v)
        own[0][v] = Isa::join_halves(acc[t / 2][2 * v], acc[t / 2][2 * v + 1], t % 2);
      add_segment<Decode>(own, w, entry, tokens + t, out + t * kGroupChannels);
    }
    tokens += segment_stride;
    forget_memory();
  }
}

/// Reads what `expand_to_pairs` wrote.
template <class Decode, int Tokens>
void mmla_microkernel(const MicroTile& tile) {
  if (!has_whole_pairs<Decode>(tile.w)) return microkernel<Decode, Tokens>(tile);
  const TokenPairs<typename Decode::Isa, Tokens, kChunkSteps> x(tile.x, kChunkRowBytes,
                                                                tile.w.runs * Decode::kSteps);
  TB_NO_UNROLL
  for (int panel = 0; panel < kGroupPanels; ++panel) multiply_panel<Decode, Tokens>(tile, panel, x);
}

template <class Decode, int Tokens>
consteval Microkernels<MicroTile> mmla_microkernels() {
  Microkernels<MicroTile> kernels;
  if constexpr (Tokens > 1) kernels = mmla_microkernels<Decode, Tokens - 1>();
  kernels.max_tokens = Tokens;
  kernels.by_tokens[Tokens - 1] = mmla_microkernel<Decode, Tokens>;
  return kernels;
}

}  // namespace tightbit::cpu
