// The microkernel for GGUF's blocks. Lanes and steps are as in microkernel.h, but scales change
// every 16 or 32 columns, so there are three tiers of accumulators:
//
//   a slice's     the bare products, in the dot product's own type
//   a segment's   slices times their multipliers, while the activations' scale stays the same
//   in memory     segments times that scale, and each group's offset times its activations' sum
#pragma once

#include "cpu/simd/matmul/gguf_scales.h"
#include "cpu/simd/matmul/microkernel.h"

namespace tightbit::cpu {

/// A group is multiplied in strips of this many vectors of channels. One token's float accumulators
/// need four, to hide the latency of their additions, unless steps and offsets need the registers.
/// Its short accumulators take four to share each step of activations. GCC spills four vectors
/// that are half decoded on NEON.
template <class Traits, int Tokens>
inline constexpr int kGgufStripVectors =
    Tokens == 1 && !Traits::Isa::kMultipliesByLane &&
            (Traits::Dot::kHasFloatWeights
                 ? Traits::kScaled != Scaled::in_weights || Traits::Isa::kRegisters >= 32
                 : Traits::Dot::kIsShort && Traits::Isa::kHasPairDot)
        ? 4
        : 2;

template <class SubBlock, int Tokens>
class GgufStrip {
  using Traits = typename SubBlock::Traits;
  using Dot = typename Traits::Dot;
  using Isa = typename Traits::Isa;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Acc = typename Dot::Acc;
  using Segment = std::conditional_t<Traits::kScaled == Scaled::by_sub_scales, Ints, Floats>;
  static constexpr int kVectors = kGgufStripVectors<Traits, Tokens>;
  static constexpr int kPanelVectors = kPanelChannels / Isa::kLanes;
  static constexpr int kPanels = ceil_div(kVectors, kPanelVectors);
  static constexpr int kSliceRuns = kSubBlockRuns / Traits::kSubBlockSlices;

 public:
  static constexpr int kChannels = kVectors * Isa::kLanes;

  /// Stores of accumulators could alias the micro-tile, so what the loop needs is read first.
  TB_INLINE GgufStrip(const GgufMicroTile& tile, int channel)
      : scales_(*tile.w.scales),
        x_(tile.x),
        out_(tile.acc + channel),
        channel_(channel),
        sub_blocks_(tile.w.sub_blocks),
        segment_sub_blocks_(tile.segment_sub_blocks),
        pace_(ceil_div(tile.pace * kChannels, kGroupChannels)) {
    TB_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      panels_[p] = first_run(tile.w.panels, channel + p * kPanelChannels);
      const int next = channel / kPanelChannels + kPanels + p;
      next_[p] = next < kGroupPanels ? tile.w.panels[next] : tile.ahead[next - kGroupPanels];
    }
    TB_UNROLL
    for (int p = 0; p < kGroupPanels; ++p)
      ahead_[p] = tile.ahead[p] + channel * kChunkSubBlocks / kGroupChannels * tile.pace;
  }

  TB_INLINE void multiply() const {
    Segment segments[Tokens][kVectors] = {};
    // These integer products are so few that decoding counts. Unrolled, it knows its shifts.
    if constexpr (SubBlock::kSubBlocksDiffer && !Dot::kHasFloatWeights &&
                  (Tokens == 1 || (Dot::kIsUnsigned && kHasFastBytes<Isa>))) {
      TB_UNROLL
      for (int sub_block = 0; sub_block < kChunkSubBlocks; ++sub_block) {
        add_sub_block(sub_block, kChunkSubBlocks, segments);
        // Slabs share bytes. Reading them again is cheaper than spilling them in between.
        forget_memory();
      }
    } else {
      TB_NO_UNROLL
      for (int64_t sub_block = 0; sub_block < sub_blocks_; ++sub_block)
        add_sub_block(sub_block, sub_blocks_, segments);
    }
  }

 private:
  [[nodiscard]] TB_INLINE const TokenHeader& header(int token) const {
    return *reinterpret_cast<const TokenHeader*>(x_ + token * Traits::kTokenBytes);
  }

  /// One run's share of the next chunk. The panels go round-robin, whichever is being multiplied:
  /// four even streams read faster than one, and than bursts.
  TB_INLINE void prefetch_chunk(int64_t sub_block, int run) const {
    constexpr int kPace = ceil_div(SubBlock::kPanelBytes * kChannels, kGroupChannels);
    constexpr int kLines = ceil_div(kPace, kLineBytes);
    const int64_t first = sub_block * (SubBlock::kIsExpanded ? pace_ : kPace);
    for_share<kLines * kGroupPanels>(run, [&](int index) TB_INLINE_LAMBDA {
      prefetch_here(ahead_[index % kGroupPanels], first + index / kGroupPanels * kPace / kLines);
    });
  }

  /// Part of a chunk has left the first-level cache again by the time that it is read, and the
  /// processor fetches it back early only if it is read in order.
  TB_INLINE void prefetch_strip(int64_t sub_block, int run) const {
    constexpr int kLines = ceil_div(SubBlock::kPanelBytes, kLineBytes);
    for_share<kLines * kPanels>(run, [&](int index) TB_INLINE_LAMBDA {
      prefetch(next_[index % kPanels],
               sub_block * SubBlock::kPanelBytes + index / kPanels * kLineBytes);
    });
  }

  /// One sub-block's share of the next micro-tile's activations. In a burst they would stall the
  /// loop.
  TB_INLINE void prefetch_tokens(int64_t sub_block) const {
    constexpr int kTileBytes = Tokens * Traits::kTokenBytes;
    constexpr int kShare = ceil_div(kTileBytes * kChannels, kGroupChannels * kChunkSubBlocks);
    const int64_t first =
        kTileBytes + (channel_ / kChannels * kChunkSubBlocks + sub_block) * kShare;
    TB_UNROLL
    for (int i = 0; i < kShare; i += kLineBytes) prefetch(x_, first + i);
  }

  template <int Count, class Body>
  TB_INLINE static void for_share(int run, const Body& body) {
    TB_UNROLL
    for (int index = run * Count / kSubBlockRuns; index < (run + 1) * Count / kSubBlockRuns;
         ++index)
      body(index);
  }

  TB_INLINE void add_sub_block(int64_t sub_block, int64_t sub_blocks,
                               Segment (&segments)[Tokens][kVectors]) const {
    if constexpr (SubBlock::kIsExpanded) prefetch_tokens(sub_block);
    TB_UNROLL
    for (int slice = 0; slice < Traits::kSubBlockSlices; ++slice)
      add_slice(sub_block, slice, segments);
    if (((sub_block + 1) & (segment_sub_blocks_ - 1)) == 0 || sub_block + 1 == sub_blocks)
      end_segment(sub_block, segments);
  }

  TB_INLINE void add_slice(int64_t sub_block, int own,
                           Segment (&segments)[Tokens][kVectors]) const {
    const int64_t slice = sub_block * Traits::kSubBlockSlices + own;
    if constexpr (Traits::kScaled == Scaled::in_weights) {
      add_runs(sub_block, own, segments);
    } else {
      Acc acc[Tokens][kVectors];
      TB_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Acc start =
            Traits::kHasStarts ? as<Acc>(splat<Ints>(header(t).starts[slice])) : Acc{};
        TB_UNROLL
        for (Acc& sum : acc[t]) sum = start;
      }
      add_runs(sub_block, own, acc);
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto multiplier = load<Segment>(&scales_.multipliers[slice][channel(v)]);
        TB_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          if constexpr (Traits::kScaled == Scaled::by_sub_scales) {
            segments[t][v] = Isa::add_word_products(segments[t][v], acc[t][v], multiplier);
          } else {
            segments[t][v] = Isa::fma(Dot::value(acc[t][v]), multiplier, segments[t][v]);
          }
        }
      }
    }
  }

  /// Expanded floats have so many steps that unrolling them would gain nothing.
  TB_INLINE void add_runs(int64_t sub_block, int slice, Acc (&acc)[Tokens][kVectors]) const {
    const int first = slice * kSliceRuns;
    if constexpr (SubBlock::kIsExpanded && Dot::kHasFloatWeights) {
      TB_UNROLL
      for (int run = 0; run < kSliceRuns; ++run) prefetch_chunk(sub_block, first + run);
      TB_NO_UNROLL
      for (int run = 0; run < kSliceRuns; ++run) add_run(sub_block, first + run, acc);
    } else if constexpr (Dot::kHasFloatWeights && Tokens * kVectors < 4) {
      // Alternate runs have accumulators of their own, to hide the latency of additions.
      static_assert(Tokens == 1);
      Acc others[Tokens][kVectors] = {};
      TB_UNROLL
      for (int run = 0; run < kSliceRuns; ++run) {
        prefetch_chunk(sub_block, first + run);
        add_run(sub_block, first + run, run % 2 == 0 ? others : acc);
      }
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[0][v] += others[0][v];
    } else {
      TB_UNROLL
      for (int run = 0; run < kSliceRuns; ++run) {
        prefetch_chunk(sub_block, first + run);
        if constexpr (!SubBlock::kIsExpanded && !Dot::kHasFloatWeights)
          prefetch_strip(sub_block, first + run);
        add_run(sub_block, first + run, acc);
      }
    }
  }

  TB_INLINE void add_run(int64_t sub_block, int run, Acc (&acc)[Tokens][kVectors]) const {
    const SubBlock reader(sub_block);
    const auto weights = [&](int v, int step) TB_INLINE_LAMBDA {
      const Ints levels = SubBlock::step(
          reader.run(panels_[v / kPanelVectors] + v % kPanelVectors * Isa::kBytes, run), step);
      if constexpr (Traits::kScaled == Scaled::in_weights && !SubBlock::kIsExpanded) {
        return SubBlock::complete(
            levels, scales_, sub_block * Traits::kSubBlockSlices + run / kSliceRuns, channel(v));
      } else {
        return levels;
      }
    };
    const int64_t first_step = sub_block * Traits::kSubBlockSteps + run * Traits::kRunSteps;
    add_steps<Dot, Traits::kRunSteps, Traits::kTokenBytes>(
        acc, weights, x_ + sizeof(TokenHeader) + first_step * kStepBytes);
  }

  TB_INLINE void end_segment(int64_t sub_block, Segment (&segments)[Tokens][kVectors]) const {
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto token_scale = splat<Floats>(header(t).scales[sub_block]);
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats sum = __builtin_convertvector(segments[t][v], Floats);
        if constexpr (Traits::kScaled == Scaled::by_sub_scales)
          sum *= load<Floats>(&scales_.scales[channel(v)]);
        float* to = out_ + t * kGroupChannels + v * Isa::kLanes;
        store(to, Isa::fma(sum, token_scale, load<Floats>(to)));
        segments[t][v] = Segment{};
      }
    }
    // Or else the compiler keeps those in memory on the stack.
    if constexpr (SubBlock::kIsExpanded) forget_memory();
  }

  [[nodiscard]] TB_INLINE int64_t channel(int vector) const {
    return channel_ + vector * Isa::kLanes;
  }

  const ChunkScales& scales_;
  const uint8_t* x_;
  float* out_;
  int64_t channel_;
  int sub_blocks_;
  int segment_sub_blocks_;
  /// The bytes of each panel's next chunk that one sub-block prefetches.
  int64_t pace_;
  const uint8_t* ahead_[kGroupPanels];
  const uint8_t* panels_[kPanels];
  /// Those of the next strip.
  const uint8_t* next_[kPanels];
};

/// The offsets' share is a small product of its own, with one term for each group.
template <class Isa, int Tokens, int TokenBytes>
__attribute__((noinline)) void add_offsets(const GgufMicroTile& tile) {
  using Floats = typename Isa::Floats;
  constexpr int kVectors = kStripVectors<Isa, Tokens>;
  const GgufMicroTile own = tile;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += kVectors * Isa::kLanes) {
    const auto for_each_accumulator = [&](const auto& body) TB_INLINE_LAMBDA {
      TB_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        TB_UNROLL
        for (int v = 0; v < kVectors; ++v) body(t, v, int64_t{channel} + v * Isa::kLanes);
      }
    };
    Floats out[Tokens][kVectors];
    for_each_accumulator([&](int t, int v, int64_t c) TB_INLINE_LAMBDA {
      out[t][v] = load<Floats>(own.acc + t * kGroupChannels + c);
    });
    int64_t group = 0;
    do {
      for_each_accumulator([&](int t, int v, int64_t c) TB_INLINE_LAMBDA {
        const float sum = reinterpret_cast<const TokenHeader*>(own.x + t * TokenBytes)->sums[group];
        out[t][v] =
            Isa::fma(load<Floats>(&own.w.scales->offsets[group][c]), splat<Floats>(sum), out[t][v]);
      });
    } while (++group != own.offset_groups);
    for_each_accumulator([&](int t, int v, int64_t c) TB_INLINE_LAMBDA {
      store(own.acc + t * kGroupChannels + c, out[t][v]);
    });
  }
}

template <class SubBlock, int Tokens>
void gguf_microkernel(const GgufMicroTile& tile) {
  using Traits = typename SubBlock::Traits;
  using Strip = GgufStrip<SubBlock, Tokens>;
  constexpr int kStrips = kGroupChannels / Strip::kChannels;
  TB_NO_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    const int channel = strip * Strip::kChannels;
    if constexpr (!SubBlock::kIsExpanded) {
      // Not all at once, so that prefetching never pauses for long.
      for (int lane = 0; lane < Strip::kChannels; lane += Traits::Isa::kLanes)
        read_scales<typename Traits::Dot, typename SubBlock::Format>(tile.w, channel + lane);
    }
    Strip(tile, channel).multiply();
  }
  if constexpr (Traits::kScaled != Scaled::in_weights) {
    if (tile.offset_groups > 0)
      add_offsets<typename Traits::Isa, Tokens, Traits::kTokenBytes>(tile);
  }
}

/// Each step of a panel becomes one line.
template <class Dot, class F>
void expand_gguf(const GgufChunk& chunk, uint8_t* out) {
  using SubBlock = DirectSubBlock<Dot, F>;
  using Traits = typename SubBlock::Traits;
  using Isa = typename Dot::Isa;
  const GgufChunk w = chunk;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    read_scales<Dot, F>(chunk, channel);
    const uint8_t* panel = first_run(w.panels, channel);
    uint8_t* to = out + channel / kPanelChannels * Traits::kExpandedPanelBytes +
                  channel % kPanelChannels * kStepBytes;
    TB_NO_UNROLL
    for (int sub_block = 0; sub_block < w.sub_blocks; ++sub_block) {
      const SubBlock reader(sub_block);
      TB_UNROLL
      for (int run = 0; run < kSubBlockRuns; ++run) {
        const auto bytes = reader.run(panel, run);
        TB_UNROLL
        for (int step = 0; step < Traits::kRunSteps; ++step, to += kLineBytes) {
          auto weights = SubBlock::step(bytes, step);
          if constexpr (GgufRules<Dot, F>::kIsFp32) {
            const int group =
                sub_block * (kSubBlockColumns / F::kGroup) + run * kRunBytes / F::kGroup;
            weights = SubBlock::complete(weights, *w.scales, group, channel);
          }
          store(to, weights);
        }
      }
    }
  }
}

}  // namespace tightbit::cpu
