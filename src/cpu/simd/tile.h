// The main loops of every product. A tile's sums stay in registers for a whole segment of K: one
// vector for each token and each kLanes channels. Both forms of a kernel add in the same order.
#pragma once

#include <type_traits>

#include "cpu/simd/decoders.h"

namespace tightbit::cpu {

/// A group is multiplied in strips of this many vectors of channels: as many as leave registers
/// for the weights.
template <class Isa, int Tokens>
inline constexpr int kStripVectors = Isa::kRegisters >= 32 || Tokens <= 2 ? 4 : 2;

/// The first run of `channel` in a group's panels.
TB_INLINE const uint8_t* first_run(const uint8_t* const (&panels)[kGroupPanels], int channel) {
  return panels[channel / kPanelChannels] + channel % kPanelChannels * kRunBytes;
}

template <class Decode>
TB_INLINE const float* zero_points_at(const WeightChunk& w, int segment, int channel) {
  return Decode::kReadsZeroPoints ? w.zero_points + segment * kGroupChannels + channel : nullptr;
}

/// Adds one segment's sums to those in memory, under its block scales if there are any.
template <class Isa, class Sum, int Tokens, int Vectors>
TB_INLINE void add_segment(const Sum (&sums)[Tokens][Vectors], const float* w_scales,
                           const TokenSegment* tokens, float* totals) {
  using Floats = typename Isa::Floats;
  if (w_scales == nullptr) {
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      TB_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* total = totals + t * kGroupChannels + v * Isa::kLanes;
        store(total, load<Sum>(total) + sums[t][v]);
      }
    }
    return;
  }
  TB_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const float x_scale = tokens[t].scale;
    TB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* total = totals + t * kGroupChannels + v * Isa::kLanes;
      const Floats scale = load<Floats>(w_scales + v * Isa::kLanes) * x_scale;
      store(total,
            Isa::fma(__builtin_convertvector(sums[t][v], Floats), scale, load<Floats>(total)));
    }
  }
}

template <class Decode, int Tokens>
TB_INLINE void multiply_strip(const Tile& tile, int channel) {
  using Dot = typename Decode::Dot;
  using Isa = typename Dot::Isa;
  using Ints = typename Isa::Ints;
  using Sum = typename Dot::Sum;
  constexpr int kVectors = kStripVectors<Isa, Tokens>;
  constexpr int kPanelVectors = kPanelChannels / Isa::kLanes;
  constexpr int kPanels = ceil_div(kVectors, kPanelVectors);
  const Decode decode;
  const WeightChunk& w = tile.w;

  const uint8_t* panels[kPanels];
  const uint8_t* ahead[kPanels];
  TB_UNROLL
  for (int p = 0; p < kPanels; ++p) {
    panels[p] = first_run(w.panels, channel + p * kPanelChannels);
    ahead[p] = tile.ahead[channel / kPanelChannels + p];
  }

  for (int64_t segment = 0, line = 0; line < w.lines; ++segment) {
    const TokenSegment* tokens = tile.segments + segment * tile.segment_stride;
    Sum sums[Tokens][kVectors];
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Sum start = Dot::kWeightOffset == 0 ? Sum{} : as<Sum>(splat<Ints>(tokens[t].start));
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = start;
    }

    const int64_t end = min_of<int64_t>(line + w.segment_lines, w.lines);
    do {
      TB_UNROLL
      for (int p = 0; p < kPanels; ++p) prefetch(ahead[p], line * tile.pace);
      if constexpr (std::is_same_v<Decode, Expanded<Dot>>) {
        prefetch(tile.x, Tokens * (kChunkRowBytes + line * kStepBytes));
      }
      TB_UNROLL
      for (int step = 0; step < Decode::kSteps; ++step) {
        Ints weights[kVectors];
        TB_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const uint8_t* runs = panels[v / kPanelVectors] + v % kPanelVectors * Isa::kBytes;
          weights[v] = decode(load<Ints>(runs + line * kLineBytes), step,
                              zero_points_at<Decode>(w, segment, channel + v * Isa::kLanes));
        }
        const uint8_t* x = tile.x + (line * Decode::kSteps + step) * kStepBytes;
        TB_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const auto values = splat<Ints>(load<int32_t>(x + t * kChunkRowBytes));
          TB_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[t][v] = Dot::add(sums[t][v], weights[v], values);
        }
      }
    } while (++line < end);

    const float* scales =
        w.scales == nullptr ? nullptr : w.scales + segment * kGroupChannels + channel;
    add_segment<Isa>(sums, scales, tokens, static_cast<float*>(tile.sums) + channel);
  }
}

template <class Decode, int Tokens>
void multiply_tile(const Tile& tile) {
  using Isa = typename Decode::Isa;
  constexpr int kStripChannels = kStripVectors<Isa, Tokens> * Isa::kLanes;
  _Pragma("GCC unroll 1") for (int channel = 0; channel < kGroupChannels;
                               channel += kStripChannels) {
    multiply_strip<Decode, Tokens>(tile, channel);
  }
}

/// Each line of codes becomes kSteps lines of weights.
template <class Decode>
void expand(const WeightChunk& chunk, uint8_t* out) {
  using Isa = typename Decode::Isa;
  const Decode decode;
  const WeightChunk w = chunk;
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    const uint8_t* from = first_run(w.panels, channel);
    uint8_t* to = out + channel / kPanelChannels * kExpandedPanelBytes +
                  channel % kPanelChannels * kStepBytes;
    for (int segment = 0, line = 0; line < w.lines; ++segment) {
      const float* zero_points = zero_points_at<Decode>(w, segment, channel);
      for (const int end = min_of(line + w.segment_lines, w.lines); line < end; ++line) {
        const auto runs = load<typename Isa::Ints>(from + line * kLineBytes);
        TB_UNROLL
        for (int step = 0; step < Decode::kSteps; ++step) {
          store(to + (line * Decode::kSteps + step) * kLineBytes, decode(runs, step, zero_points));
        }
      }
    }
  }
}

}  // namespace tightbit::cpu
