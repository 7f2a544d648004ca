// The microkernel for codes whose scales are in tables: a few tokens by 64 channels, over one
// chunk.
//
// A vector lane is one channel, so no reduction crosses lanes. Each step broadcasts four bytes of a
// token, and multiplies them by a vector of weights. Those are either decoded from their codes in
// registers (for decode), or read from where `expand` put them (for prefill).
//
//                  a strip of channels
//                [ w ][ w ][ w ][ w ]      one vector for each kLanes channels
//   token 0  x   [acc][acc][acc][acc]      in registers for a segment of K, within which no scale
//   token 1  x   [acc][acc][acc][acc]      changes; then scaled, and added to those in memory
#pragma once

#include "cpu/simd/matmul/nf4_decoders.h"
#include "cpu/simd/matmul/nibble_decoders.h"

namespace tightbit::cpu {

/// A group is multiplied in strips of this many vectors of channels: as many as leave registers
/// for the weights.
template <class Isa, int Tokens>
inline constexpr int kStripVectors = Isa::kRegisters >= 32 || Tokens <= 2 ? 4 : 2;

/// Whether floats that are half decoded, or the products of full words, would crowd the
/// accumulators out of 32 registers.
template <class Decode, int Tokens, class Isa = typename Decode::Isa>
inline constexpr bool kCrowdsRegisters =
    Isa::kRegisters >= 32 && Isa::kDecodesByBytes &&
    (Decode::Dot::kHasFloatWeights
         ? !Decode::kIsExpanded && Tokens * Decode::kSteps > 12
         : std::is_same_v<typename Decode::Dot, WideWordDot<Isa>>&& Tokens > 1);

/// One token reads fastest from all the panels at once, unless decoding takes longer than reading.
template <class Decode, int Tokens>
inline constexpr int kTileVectors =
    Tokens == 1 && Decode::kSteps <= kRunBytes ? min_of(8, kGroupChannels / Decode::Isa::kLanes)
    : kCrowdsRegisters<Decode, Tokens>         ? 2
                                               : kStripVectors<typename Decode::Isa, Tokens>;

/// The step of a run that is added in each iteration, in micro-tiles of any size. Eight steps come
/// from the low and the high nibbles alternately, and are taken a half at a time to save registers.
template <int Steps>
TB_INLINE constexpr int step_in(int index) {
  return Steps == kRunNibbles ? index % kRunBytes * 2 + index / kRunBytes : index;
}

/// Adds the products of `Steps` steps to a strip's accumulators. `weights(v, step)` gives those of
/// one vector of channels, and the tokens' steps lie `TokenBytes` apart.
template <class Dot, int Steps, int TokenBytes, int Tokens, int Vectors, class Weights>
TB_INLINE void add_steps(typename Dot::Acc (&acc)[Tokens][Vectors], const Weights& weights,
                         const uint8_t* x) {
  using Isa = typename Dot::Isa;
  using Ints = typename Isa::Ints;
  TB_UNROLL
  for (int index = 0; index < Steps; ++index) {
    const int step = step_in<Steps>(index);
    Ints decoded[Vectors];
    TB_UNROLL
    for (int v = 0; v < Vectors; ++v) decoded[v] = Isa::in_order(weights(v, step));
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto values = Dot::load_step(x + t * TokenBytes + step * kStepBytes);
      TB_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        acc[t][v] = Dot::add(acc[t][v], decoded[v], values);
        // Many float accumulators stay in order by themselves, and GCC copies marked ones
        // needlessly.
        if constexpr (!Dot::kHasFloatWeights || Tokens <= 2) acc[t][v] = Isa::in_order(acc[t][v]);
      }
    }
  }
}

/// The same for one token, a vector at a time, where the registers cannot hold all the vectors half
/// decoded.
template <class Dot, int Steps, int Vectors, class Weights>
TB_INLINE void add_steps_by_vector(typename Dot::Acc (&acc)[Vectors], const Weights& weights,
                                   const uint8_t* x) {
  using Isa = typename Dot::Isa;
  constexpr int kBatch = min_of(Steps, kRunBytes);
  TB_UNROLL
  for (int first = 0; first < Steps; first += kBatch) {
    TB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      TB_UNROLL
      for (int index = 0; index < kBatch; ++index) {
        const int step = step_in<Steps>(first + index);
        const auto values = Dot::load_step(x + step * kStepBytes);
        acc[v] = Isa::in_order(Dot::add(acc[v], weights(v, step), values));
      }
    }
  }
}

/// The first run of `channel` in a group's panels.
TB_INLINE const uint8_t* first_run(const uint8_t* const (&panels)[kGroupPanels], int channel) {
  return panels[channel / kPanelChannels] + channel % kPanelChannels * kRunBytes;
}

/// One step of a vector of channels. `entry` is their place in the chunk's tables.
template <class Decode>
TB_INLINE auto weights_of(const Decode& decode, const uint8_t* runs, int step, const WeightChunk& w,
                          int64_t entry) {
  using Ints = typename Decode::Isa::Ints;
  using Floats = typename Decode::Isa::Floats;
  const Ints weights = decode(load<Ints>(runs), step);
  if constexpr (Decode::kHasZeroPoints && Decode::Dot::kHasFloatWeights) {
    return as<Ints>(as<Floats>(weights) - load<Floats>(w.zero_points + entry));
  } else {
    return weights;
  }
}

/// Adds the products of one run of each channel of a strip, whose panels are at `lines`.
template <class Decode, class Acc, int Tokens, int Vectors>
TB_INLINE void add_run(const Decode& decode, Acc (&acc)[Tokens][Vectors],
                       const uint8_t* const* lines, const WeightChunk& w, int64_t entry,
                       const uint8_t* x) {
  using Dot = typename Decode::Dot;
  using Isa = typename Dot::Isa;
  constexpr int kPanelVectors = kPanelChannels / Isa::kLanes;
  const auto runs = [&](int v) TB_INLINE_LAMBDA {
    return lines[v / kPanelVectors] + v % kPanelVectors * Isa::kBytes;
  };
  if constexpr (Tokens == 1 && Decode::kHasUsual) {
    const bool is_usual = Decode::Usual::template takes<Vectors>(runs);
    forget_memory();
    if (__builtin_expect(is_usual, 1))
      return add_run(typename Decode::Usual{}, acc, lines, w, entry, x);
  }
  const auto weights = [&](int v, int step) TB_INLINE_LAMBDA {
    const int line = Decode::kIsExpanded ? step : 0;
    return weights_of(decode, runs(v) + line * kLineBytes, step, w, entry + v * Isa::kLanes);
  };
  if constexpr (Tokens == 1 &&
                (Isa::kRegisters < 32 || (Isa::kDecodesByBytes && Decode::kSteps > 1))) {
    add_steps_by_vector<Dot, Decode::kSteps>(acc[0], weights, x);
  } else {
    add_steps<Dot, Decode::kSteps, kChunkRowBytes>(acc, weights, x);
  }
}

/// Adds one segment's accumulators to those in memory, under its block scales if there are any.
template <class Decode, class Acc, int Tokens, int Vectors>
TB_INLINE void add_segment(const Acc (&acc)[Tokens][Vectors], const WeightChunk& w, int64_t entry,
                           const TokenSegment* tokens, float* out) {
  using Dot = typename Decode::Dot;
  using Isa = typename Dot::Isa;
  using Floats = typename Isa::Floats;
  if (!Dot::kIsShort && w.scales == nullptr) {
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      TB_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* to = out + t * kGroupChannels + v * Isa::kLanes;
        store(to, load<Acc>(to) + acc[t][v]);
      }
    }
    return;
  }
  Floats w_scales[Vectors];
  TB_UNROLL
  for (int v = 0; v < Vectors; ++v) w_scales[v] = load<Floats>(w.scales + entry + v * Isa::kLanes);
  TB_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const TokenSegment token = tokens[t];
    TB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Floats sum = Dot::value(acc[t][v]);
      if constexpr (Decode::kHasZeroPoints && Dot::kIsUnsigned) {
        // These are all integers, so nothing is lost where they cancel.
        sum = Isa::fma(load<Floats>(w.zero_points + entry + v * Isa::kLanes),
                       splat<Floats>(token.per_zero_point), sum);
      }
      float* to = out + t * kGroupChannels + v * Isa::kLanes;
      store(to, Isa::fma(sum, w_scales[v] * token.scale, load<Floats>(to)));
    }
  }
}

/// A chunk of bytes waits in the second-level cache if the vectors are so wide that they outrun
/// memory: the first cannot hold two chunks.
template <class Decode>
TB_INLINE void prefetch_weights(const uint8_t* panel, int64_t bytes) {
  if constexpr (Decode::Isa::kBytes == kLineBytes && Decode::kRunValues == kRunBytes) {
    prefetch_far(panel, bytes);
  } else {
    prefetch(panel, bytes);
  }
}

template <class Decode, int Tokens>
TB_INLINE void multiply_strip(const MicroTile& tile, int channel) {
  using Dot = typename Decode::Dot;
  using Isa = typename Dot::Isa;
  using Ints = typename Isa::Ints;
  using Acc = typename Dot::Acc;
  constexpr int kVectors = kTileVectors<Decode, Tokens>;
  constexpr int kPanelVectors = kPanelChannels / Isa::kLanes;
  constexpr int kPanels = ceil_div(kVectors, kPanelVectors);
  constexpr int kRunStepBytes = Decode::kSteps * kStepBytes;
  constexpr int kStrips = kGroupChannels / (kVectors * Isa::kLanes);
  const Decode decode;

  // The stores below could alias the micro-tile, so all of it is read first.
  const WeightChunk w = tile.w;
  const int64_t pace = tile.pace;
  const int64_t segment_stride = tile.segment_stride;
  const int64_t segment_bytes = w.segment_runs * kRunStepBytes;
  float* const out = static_cast<float*>(tile.acc) + channel;
  const TokenSegment* tokens = tile.segments;
  const uint8_t* x = tile.x;
  const uint8_t* const x_end = x + w.runs * kRunStepBytes;
  // Each strip prefetches its share of the next micro-tile's activations.
  const uint8_t* next_x =
      x + Tokens * kChunkRowBytes + Tokens * kChunkRowBytes / kGroupChannels * channel;
  const uint8_t* lines[kPanels];
  const uint8_t* ahead[kPanels];
  TB_UNROLL
  for (int p = 0; p < kPanels; ++p) {
    lines[p] = first_run(tile.w.panels, channel + p * kPanelChannels);
    ahead[p] = tile.ahead[channel / kPanelChannels + p];
  }

  // Where a line a run is enough, the panels are prefetched round-robin. Memory is faster without
  // bursts.
  const bool round_robin = kStrips == 1 && Tokens > 2 && pace * kGroupPanels <= kLineBytes;
  uint64_t index = 0;
  int64_t fetched = 0;
  for (int64_t segment = 0; x != x_end; ++segment, tokens += segment_stride) {
    const int64_t entry =
        (Decode::kIsExpanded ? segment : segment >> w.table_shift) * kGroupChannels + channel;
    Acc acc[Tokens][kVectors];
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Acc start = Dot::kIsUnsigned ? as<Acc>(splat<Ints>(tokens[t].start)) : Acc{};
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[t][v] = start;
    }

    const uint8_t* const end = x + min_of(segment_bytes, x_end - x);
    do {
      if (round_robin) {
        prefetch_weights<Decode>(tile.ahead[index++ % kGroupPanels], fetched);
      } else {
        TB_UNROLL
        for (const uint8_t* panel : ahead) prefetch_weights<Decode>(panel, fetched);
      }
      fetched += pace;
      if constexpr (Decode::kIsExpanded) {
        for (int i = 0; i < Tokens * kRunStepBytes / kStrips; i += kLineBytes) prefetch(next_x, i);
        next_x += ceil_div(Tokens * kRunStepBytes, kStrips);
      }
      add_run(decode, acc, lines, w, entry, x);
      TB_UNROLL
      for (const uint8_t*& line : lines)
        line += (Decode::kIsExpanded ? Decode::kSteps : 1) * kLineBytes;
      x += kRunStepBytes;
    } while (x != end);

    add_segment<Decode>(acc, w, entry, tokens, out);
    forget_memory();
  }
}

template <class Decode, int Tokens>
void microkernel(const MicroTile& tile) {
  constexpr int kStripChannels = kTileVectors<Decode, Tokens> * Decode::Isa::kLanes;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += kStripChannels) {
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
    for (int entry = channel, line = 0; line < w.runs; entry += kGroupChannels) {
      for (const int end = min_of(line + w.segment_runs, w.runs); line < end; ++line) {
        typename Isa::Ints steps[Decode::kSteps];
        TB_UNROLL
        for (int step = 0; step < Decode::kSteps; ++step) {
          steps[step] = weights_of(decode, from + line * kLineBytes, step, w, entry);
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
