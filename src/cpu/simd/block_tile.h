// The main loop of products with GGUF's blocks. Sums are kept at three levels:
//
//   a span's     the bare products, in the dot product's own type
//   a segment's  spans times their multipliers, while the activations' scale stays the same
//   the totals   segments times that scale, and each group's offset times its activations' sum
#pragma once

#include "cpu/simd/block_terms.h"
#include "cpu/simd/tile.h"

namespace tightbit::cpu {

/// A group is multiplied in strips of this many vectors of channels. One token's float sums need
/// four, to hide the latency of their additions, unless steps and offsets need the registers. Its
/// short sums take four to share each step of activations.
template <class Sums, int Tokens>
inline constexpr int kBlockStripVectors =
    Tokens == 1 && (Sums::Dot::kHasFloatWeights
                        ? Sums::kScaled != Scaled::in_weights || Sums::Isa::kRegisters >= 32
                        : Sums::Dot::kIsShort && Sums::Isa::kHasPairDot)
        ? 4
        : 2;

template <class Slab, int Tokens>
class BlockStrip {
  using Sums = typename Slab::Sums;
  using Dot = typename Sums::Dot;
  using Isa = typename Sums::Isa;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Sum = typename Dot::Sum;
  using Segment = std::conditional_t<Sums::kScaled == Scaled::by_sub_scales, Ints, Floats>;
  static constexpr int kVectors = kBlockStripVectors<Sums, Tokens>;
  static constexpr int kPanelVectors = kPanelChannels / Isa::kLanes;
  static constexpr int kPanels = ceil_div(kVectors, kPanelVectors);
  static constexpr int kSpanRuns = kSlabRuns / Sums::kSlabSpans;

 public:
  static constexpr int kChannels = kVectors * Isa::kLanes;

  /// Stores to the totals could alias the tile, so what the sums need is read first.
  TB_INLINE BlockStrip(const BlockTile& tile, int channel)
      : scales_(*tile.w.scales),
        x_(tile.x),
        totals_(tile.sums + channel),
        channel_(channel),
        slabs_(tile.w.slabs),
        segment_slabs_(tile.segment_slabs),
        pace_(ceil_div(tile.pace * kChannels, kGroupChannels)) {
    TB_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      panels_[p] = first_run(tile.w.panels, channel + p * kPanelChannels);
      const int next = channel / kPanelChannels + kPanels + p;
      next_[p] = next < kGroupPanels ? tile.w.panels[next] : tile.ahead[next - kGroupPanels];
    }
    TB_UNROLL
    for (int p = 0; p < kGroupPanels; ++p)
      ahead_[p] = tile.ahead[p] + channel * kChunkSlabs / kGroupChannels * tile.pace;
  }

  TB_INLINE void multiply() const {
    Segment segments[Tokens][kVectors] = {};
    // These integer products are so few that decoding counts. Unrolled, it knows its shifts.
    if constexpr (Slab::kSlabsDiffer && !Dot::kHasFloatWeights &&
                  (Tokens == 1 || (Dot::kIsUnsigned && kHasFastBytes<Isa>))) {
      TB_UNROLL
      for (int slab = 0; slab < kChunkSlabs; ++slab) {
        add_slab(slab, kChunkSlabs, segments);
        // Slabs share bytes. Reading them again is cheaper than spilling them in between.
        forget_memory();
      }
    } else {
      TB_NO_UNROLL
      for (int64_t slab = 0; slab < slabs_; ++slab) add_slab(slab, slabs_, segments);
    }
  }

 private:
  [[nodiscard]] TB_INLINE const TokenTerms& terms(int token) const {
    return *reinterpret_cast<const TokenTerms*>(x_ + token * Sums::kTokenBytes);
  }

  /// One run's share of the next chunk. The panels take turns, whichever is being multiplied: four
  /// even streams read faster than one, and than bursts.
  TB_INLINE void prefetch_chunk(int64_t slab, int run) const {
    constexpr int kPace = ceil_div(Slab::kPanelBytes * kChannels, kGroupChannels);
    constexpr int kRounds = ceil_div(kPace, kLineBytes);
    const int64_t first = slab * (Slab::kIsExpanded ? pace_ : kPace);
    for_share<kRounds * kGroupPanels>(run, [&](int turn) TB_INLINE_LAMBDA {
      prefetch_here(ahead_[turn % kGroupPanels], first + turn / kGroupPanels * kPace / kRounds);
    });
  }

  /// Part of a chunk has left the first-level cache again by the time that it is read, and the
  /// processor fetches it back early only if it is read in order.
  TB_INLINE void prefetch_strip(int64_t slab, int run) const {
    constexpr int kRounds = ceil_div(Slab::kPanelBytes, kLineBytes);
    for_share<kRounds * kPanels>(run, [&](int turn) TB_INLINE_LAMBDA {
      prefetch(next_[turn % kPanels], slab * Slab::kPanelBytes + turn / kPanels * kLineBytes);
    });
  }

  /// One slab's share of the next tile's activations. In a burst they would stall the loop.
  TB_INLINE void prefetch_tokens(int64_t slab) const {
    constexpr int kTileBytes = Tokens * Sums::kTokenBytes;
    constexpr int kShare = ceil_div(kTileBytes * kChannels, kGroupChannels * kChunkSlabs);
    const int64_t first = kTileBytes + (channel_ / kChannels * kChunkSlabs + slab) * kShare;
    TB_UNROLL
    for (int i = 0; i < kShare; i += kLineBytes) prefetch(x_, first + i);
  }

  template <int Turns, class Body>
  TB_INLINE static void for_share(int run, const Body& body) {
    TB_UNROLL
    for (int turn = run * Turns / kSlabRuns; turn < (run + 1) * Turns / kSlabRuns; ++turn)
      body(turn);
  }

  TB_INLINE void add_slab(int64_t slab, int64_t slabs,
                          Segment (&segments)[Tokens][kVectors]) const {
    if constexpr (Slab::kIsExpanded) prefetch_tokens(slab);
    TB_UNROLL
    for (int span = 0; span < Sums::kSlabSpans; ++span) add_span(slab, span, segments);
    if (((slab + 1) & (segment_slabs_ - 1)) == 0 || slab + 1 == slabs) end_segment(slab, segments);
  }

  TB_INLINE void add_span(int64_t slab, int own, Segment (&segments)[Tokens][kVectors]) const {
    const int64_t span = slab * Sums::kSlabSpans + own;
    if constexpr (Sums::kScaled == Scaled::in_weights) {
      add_runs(slab, own, segments);
    } else {
      Sum sums[Tokens][kVectors];
      TB_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Sum start = Sums::kHasStarts ? as<Sum>(splat<Ints>(terms(t).starts[span])) : Sum{};
        TB_UNROLL
        for (Sum& sum : sums[t]) sum = start;
      }
      add_runs(slab, own, sums);
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto multiplier = load<Segment>(&scales_.multipliers[span][channel(v)]);
        TB_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          if constexpr (Sums::kScaled == Scaled::by_sub_scales) {
            segments[t][v] = Isa::add_word_products(segments[t][v], sums[t][v], multiplier);
          } else {
            segments[t][v] = Isa::fma(Dot::value(sums[t][v]), multiplier, segments[t][v]);
          }
        }
      }
    }
  }

  /// Expanded floats have so many steps that unrolling them would gain nothing.
  TB_INLINE void add_runs(int64_t slab, int span, Sum (&sums)[Tokens][kVectors]) const {
    const int first = span * kSpanRuns;
    if constexpr (Slab::kIsExpanded && Dot::kHasFloatWeights) {
      TB_UNROLL
      for (int run = 0; run < kSpanRuns; ++run) prefetch_chunk(slab, first + run);
      TB_NO_UNROLL
      for (int run = 0; run < kSpanRuns; ++run) add_run(slab, first + run, sums);
    } else if constexpr (Dot::kHasFloatWeights && Tokens * kVectors < 4) {
      // Alternate runs have sums of their own, to hide the latency of additions.
      static_assert(Tokens == 1);
      Sum others[Tokens][kVectors] = {};
      TB_UNROLL
      for (int run = 0; run < kSpanRuns; ++run) {
        prefetch_chunk(slab, first + run);
        add_run(slab, first + run, run % 2 == 0 ? others : sums);
      }
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[0][v] += others[0][v];
    } else {
      TB_UNROLL
      for (int run = 0; run < kSpanRuns; ++run) {
        prefetch_chunk(slab, first + run);
        if constexpr (!Slab::kIsExpanded && !Dot::kHasFloatWeights)
          prefetch_strip(slab, first + run);
        add_run(slab, first + run, sums);
      }
    }
  }

  TB_INLINE void add_run(int64_t slab, int run, Sum (&sums)[Tokens][kVectors]) const {
    const Slab reader(slab);
    const auto weights = [&](int v, int step) TB_INLINE_LAMBDA {
      const Ints levels = Slab::step(
          reader.run(panels_[v / kPanelVectors] + v % kPanelVectors * Isa::kBytes, run), step);
      if constexpr (Sums::kScaled == Scaled::in_weights && !Slab::kIsExpanded) {
        return Slab::complete(levels, scales_, slab * Sums::kSlabSpans + run / kSpanRuns,
                              channel(v));
      } else {
        return levels;
      }
    };
    const int64_t first_step = slab * Sums::kSlabSteps + run * Sums::kRunSteps;
    add_steps<Dot, Sums::kRunSteps, Sums::kTokenBytes>(
        sums, weights, x_ + sizeof(TokenTerms) + first_step * kStepBytes);
  }

  TB_INLINE void end_segment(int64_t slab, Segment (&segments)[Tokens][kVectors]) const {
    TB_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto token_scale = splat<Floats>(terms(t).scales[slab]);
      TB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats sum = __builtin_convertvector(segments[t][v], Floats);
        if constexpr (Sums::kScaled == Scaled::by_sub_scales)
          sum *= load<Floats>(&scales_.scales[channel(v)]);
        float* total = totals_ + t * kGroupChannels + v * Isa::kLanes;
        store(total, Isa::fma(sum, token_scale, load<Floats>(total)));
        segments[t][v] = Segment{};
      }
    }
    // Or else the compiler keeps the totals on the stack.
    if constexpr (Slab::kIsExpanded) forget_memory();
  }

  [[nodiscard]] TB_INLINE int64_t channel(int vector) const {
    return channel_ + vector * Isa::kLanes;
  }

  const ChunkScales& scales_;
  const uint8_t* x_;
  float* totals_;
  int64_t channel_;
  int slabs_;
  int segment_slabs_;
  /// The bytes of each panel's next chunk that one slab prefetches.
  int64_t pace_;
  const uint8_t* ahead_[kGroupPanels];
  const uint8_t* panels_[kPanels];
  /// Those of the next strip.
  const uint8_t* next_[kPanels];
};

/// The offsets' share is a small product of its own, with one term for each group.
template <class Isa, int Tokens, int TokenBytes>
__attribute__((noinline)) void add_offsets(const BlockTile& tile) {
  using Floats = typename Isa::Floats;
  constexpr int kVectors = kStripVectors<Isa, Tokens>;
  const BlockTile own = tile;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += kVectors * Isa::kLanes) {
    const auto for_each_total = [&](const auto& body) TB_INLINE_LAMBDA {
      TB_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        TB_UNROLL
        for (int v = 0; v < kVectors; ++v) body(t, v, int64_t{channel} + v * Isa::kLanes);
      }
    };
    Floats totals[Tokens][kVectors];
    for_each_total([&](int t, int v, int64_t c) TB_INLINE_LAMBDA {
      totals[t][v] = load<Floats>(own.sums + t * kGroupChannels + c);
    });
    int64_t group = 0;
    do {
      for_each_total([&](int t, int v, int64_t c) TB_INLINE_LAMBDA {
        const float sum = reinterpret_cast<const TokenTerms*>(own.x + t * TokenBytes)->sums[group];
        totals[t][v] = Isa::fma(load<Floats>(&own.w.scales->offsets[group][c]), splat<Floats>(sum),
                                totals[t][v]);
      });
    } while (++group != own.offset_groups);
    for_each_total([&](int t, int v, int64_t c) TB_INLINE_LAMBDA {
      store(own.sums + t * kGroupChannels + c, totals[t][v]);
    });
  }
}

template <class Slab, int Tokens>
void multiply_blocks(const BlockTile& tile) {
  using Sums = typename Slab::Sums;
  using Strip = BlockStrip<Slab, Tokens>;
  constexpr int kStrips = kGroupChannels / Strip::kChannels;
  TB_NO_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    const int channel = strip * Strip::kChannels;
    if constexpr (!Slab::kIsExpanded) {
      // Not all at once, so that prefetching never pauses for long.
      for (int lane = 0; lane < Strip::kChannels; lane += Sums::Isa::kLanes)
        read_scales<typename Sums::Dot, typename Slab::Format>(tile.w, channel + lane);
    }
    Strip(tile, channel).multiply();
  }
  if constexpr (Sums::kScaled != Scaled::in_weights) {
    if (tile.offset_groups > 0) add_offsets<typename Sums::Isa, Tokens, Sums::kTokenBytes>(tile);
  }
}

/// Each step of a panel becomes one line.
template <class Dot, class F>
void expand_blocks(const BlockChunk& chunk, uint8_t* out) {
  using Slab = DirectSlab<Dot, F>;
  using Sums = typename Slab::Sums;
  using Isa = typename Dot::Isa;
  const BlockChunk w = chunk;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    read_scales<Dot, F>(chunk, channel);
    const uint8_t* panel = first_run(w.panels, channel);
    uint8_t* to = out + channel / kPanelChannels * Sums::kExpandedPanelBytes +
                  channel % kPanelChannels * kStepBytes;
    TB_NO_UNROLL
    for (int slab = 0; slab < w.slabs; ++slab) {
      const Slab reader(slab);
      TB_UNROLL
      for (int run = 0; run < kSlabRuns; ++run) {
        const auto bytes = reader.run(panel, run);
        TB_UNROLL
        for (int step = 0; step < Sums::kRunSteps; ++step, to += kLineBytes) {
          auto weights = Slab::step(bytes, step);
          if constexpr (BlockRules<Dot, F>::kIsFp32) {
            const int group = slab * (kSlabColumns / F::kGroup) + run * kRunBytes / F::kGroup;
            weights = Slab::complete(weights, *w.scales, group, channel);
          }
          store(to, weights);
        }
      }
    }
  }
}

}  // namespace tightbit::cpu
