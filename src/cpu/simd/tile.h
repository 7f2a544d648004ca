// The main loops of every product. A tile's sums stay in registers for a whole segment of K: one
// vector for each token and each kLanes channels. Both forms of a kernel add in the same order.
#pragma once

#include <type_traits>

#include "cpu/simd/nibbles.h"

namespace tightbit::cpu {

/// A group is multiplied in strips of this many vectors of channels: as many as leave registers
/// for the weights.
template <class Isa, int Tokens>
inline constexpr int kStripVectors = Isa::kRegisters >= 32 || Tokens <= 2 ? 4 : 2;

/// The first run of `channel` in a group's panels.
TB_INLINE const uint8_t* first_run(const uint8_t* const (&panels)[kGroupPanels], int channel) {
  return panels[channel / kPanelChannels] + channel % kPanelChannels * kRunBytes;
}

/// One step of a vector of channels. `entry` is their place in the chunk's tables.
template <class Decode>
TB_INLINE auto weights_of(const Decode& decode, const uint8_t* runs, int step,
                          const float* zero_points, int64_t entry) {
  using Ints = typename Decode::Isa::Ints;
  using Floats = typename Decode::Isa::Floats;
  const Ints weights = decode(load<Ints>(runs), step);
  if constexpr (Decode::kSubtractsZeroPoints) {
    return as<Ints>(as<Floats>(weights) - load<Floats>(zero_points + entry));
  } else {
    return weights;
  }
}

/// Replaces each total in memory with `update(total, token, vector)`.
template <class Total, int Tokens, int Vectors, class Update>
TB_INLINE void update_totals(float* totals, const Update& update) {
  TB_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    TB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* total = totals + t * kGroupChannels + v * (sizeof(Total) / sizeof(float));
      store(total, update(load<Total>(total), t, v));
    }
  }
}

/// Adds one segment's sums to the totals, under its block scales if there are any.
template <class Dot, int Tokens, int Vectors>
TB_INLINE void add_segment(const typename Dot::Sum (&sums)[Tokens][Vectors], const WeightChunk& w,
                           int64_t entry, const TokenSegment* tokens, float* totals) {
  using Isa = typename Dot::Isa;
  using Floats = typename Isa::Floats;
  using Sum = typename Dot::Sum;
  if (!Dot::kIsShort && w.scales == nullptr) {
    return update_totals<Sum, Tokens, Vectors>(
        totals, [&](Sum total, int t, int v) TB_INLINE_LAMBDA { return total + sums[t][v]; });
  }
  Floats w_scales[Vectors];
  TB_UNROLL
  for (int v = 0; v < Vectors; ++v) w_scales[v] = load<Floats>(w.scales + entry + v * Isa::kLanes);
  const auto add_scaled = [&](const auto& sum_of) TB_INLINE_LAMBDA {
    float x_scale = 0.0F;
    update_totals<Floats, Tokens, Vectors>(
        totals, [&](Floats total, int t, int v) TB_INLINE_LAMBDA {
          if (v == 0) x_scale = tokens[t].scale;
          return Isa::fma(sum_of(t, v), w_scales[v] * x_scale, total);
        });
  };
  if (Dot::kIsUnsigned && w.zero_points != nullptr) {
    // All three operands are integers, so nothing is lost where the result is small.
    add_scaled([&](int t, int v) TB_INLINE_LAMBDA {
      return Isa::fma(load<Floats>(w.zero_points + entry + v * Isa::kLanes),
                      splat<Floats>(tokens[t].per_zero_point), Dot::value(sums[t][v]));
    });
  } else {
    add_scaled([&](int t, int v) TB_INLINE_LAMBDA { return Dot::value(sums[t][v]); });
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
    const int64_t entry = segment * kGroupChannels + channel;
    Sum sums[Tokens][kVectors];
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Sum start = Dot::kIsUnsigned ? as<Sum>(splat<Ints>(tokens[t].start)) : Sum{};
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
          weights[v] = weights_of(decode, runs + line * kLineBytes, step, w.zero_points,
                                  entry + v * Isa::kLanes);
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

    add_segment<Dot>(sums, w, entry, tokens, static_cast<float*>(tile.sums) + channel);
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
      const int entry = segment * kGroupChannels + channel;
      for (const int end = min_of(line + w.segment_lines, w.lines); line < end; ++line) {
        typename Isa::Ints steps[Decode::kSteps];
        TB_UNROLL
        for (int step = 0; step < Decode::kSteps; ++step) {
          steps[step] = weights_of(decode, from + line * kLineBytes, step, w.zero_points, entry);
        }
        if constexpr (Decode::Dot::kHasFloatWeights) {
          if (w.scales != nullptr) {
            const auto scales = load<typename Isa::Floats>(w.scales + entry);
            TB_UNROLL
            for (auto& step : steps) step = Decode::Dot::scaled(step, scales);
          }
        }
        TB_UNROLL
        for (int step = 0; step < Decode::kSteps; ++step) {
          store(to + (line * Decode::kSteps + step) * kLineBytes, steps[step]);
        }
      }
    }
  }
}

}  // namespace tightbit::cpu
