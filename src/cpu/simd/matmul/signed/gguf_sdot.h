// The microkernel for GGUF's blocks on `sdot`. The instruction picks its step from a lane, so one
// load gives four of a token's steps. With 32 registers the float accumulators stay in them for the
// whole chunk, and each slice's integer sum is scaled and added at once.
#pragma once

#include "cpu/simd/matmul/gguf_microkernel.h"
#include "cpu/simd/matmul/signed/dot.h"

namespace tightbit::cpu {

/// One strip's share of the next chunk's weights, and of the next micro-tile's activations.
template <int StripChannels, int TileBytes>
TB_INLINE void prefetch_share(const GgufMicroTile& tile, int channel) {
  constexpr int kTokenShare = ceil_div(TileBytes * StripChannels, kGroupChannels);
  const int share = tile.pace * (kChunkSubBlocks * StripChannels / kPanelChannels);
  const uint8_t* const ahead = tile.ahead[channel / kPanelChannels];
  for (int i = 0; i < share; i += kLineBytes)
    prefetch(ahead, channel % kPanelChannels / StripChannels * share + i);
  TB_UNROLL
  for (int i = 0; i < kTokenShare; i += kLineBytes)
    prefetch(tile.x, TileBytes + channel / StripChannels * kTokenShare + i);
}

/// Whether a strip widens each block's scale where it uses it. Otherwise `read_scales` goes first,
/// for a format whose scales take more work, or for the outliers of a token in limbs.
template <class SubBlock, int Tokens>
consteval bool reads_own_scales() {
  if constexpr (SubBlock::kIsExpanded) {
    return false;
  } else {
    using F = typename SubBlock::Format;
    return Tokens != kLimbs && !gguf::kHasSubScales<F> && !gguf::kHasOffset<F>;
  }
}

/// A strip is a panel where the registers allow: codes of five bits take more of them to decode.
template <class SubBlock, int Tokens>
consteval int sdot_strip_vectors() {
  if constexpr (SubBlock::kIsExpanded) {
    return Tokens <= 2 ? 4 : 2;
  } else {
    return Tokens == 1 || SubBlock::Format::Code::kBits != 5 ? 4 : 2;
  }
}

template <class SubBlock, int Tokens>
class SdotStrip {
  using Traits = typename SubBlock::Traits;
  using Isa = typename Traits::Isa;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr int kVectors = sdot_strip_vectors<SubBlock, Tokens>();
  static constexpr int kSliceRuns = kSubBlockRuns / Traits::kSubBlockSlices;

 public:
  static constexpr int kChannels = kVectors * Isa::kLanes;

  TB_INLINE SdotStrip(const GgufMicroTile& tile, int channel)
      : scales_(*tile.w.scales),
        x_(tile.x),
        panel_(tile.w.panels[channel / kPanelChannels]),
        ahead_(tile.ahead[channel / kPanelChannels]),
        channel_(channel) {}

  TB_INLINE void multiply(int64_t sub_blocks, float* acc) const {
    Floats out[Tokens][kVectors];
    for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
      out[t][v] = load<Floats>(acc + t * kGroupChannels + channel_ + v * Isa::kLanes);
    });
    if constexpr (SubBlock::kSubBlocksDiffer) {
      // Unrolled, decoding knows its shifts.
      TB_UNROLL
      for (int sub_block = 0; sub_block < kChunkSubBlocks; ++sub_block) {
        add_sub_block(sub_block, out);
        forget_memory();
      }
    } else {
      TB_NO_UNROLL
      for (int64_t sub_block = 0; sub_block < sub_blocks; ++sub_block)
        add_sub_block(sub_block, out);
    }
    for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
      store(acc + t * kGroupChannels + channel_ + v * Isa::kLanes, out[t][v]);
    });
  }

 private:
  template <class Body>
  TB_INLINE static void for_each_accumulator(const Body& body) {
    TB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TB_UNROLL
      for (int t = 0; t < Tokens; ++t) body(t, v);
    }
  }

  [[nodiscard]] TB_INLINE const TokenHeader& header(int token) const {
    return *reinterpret_cast<const TokenHeader*>(x_ + token * Traits::kTokenBytes);
  }

  TB_INLINE void add_sub_block(int64_t sub_block, Floats (&out)[Tokens][kVectors]) const {
    if constexpr (!SubBlock::kIsExpanded) {
      TB_UNROLL
      for (int i = 0; i < SubBlock::kPanelBytes; i += kLineBytes)
        prefetch(ahead_, sub_block * SubBlock::kPanelBytes + i);
    }
    TB_UNROLL
    for (int own = 0; own < Traits::kSubBlockSlices; ++own) {
      const int64_t slice = sub_block * Traits::kSubBlockSlices + own;
      Ints acc[Tokens][kVectors];
      for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
        acc[t][v] = Traits::kHasStarts ? splat<Ints>(header(t).starts[slice]) : Ints{};
      });
      // The runs that share bytes, as low and high nibbles, are taken one after the other.
      TB_UNROLL
      for (int i = 0; i < kSliceRuns; ++i) {
        constexpr bool kByTurns = !SubBlock::kIsExpanded && kSliceRuns == kSubBlockRuns;
        add_run(sub_block, kByTurns ? i / 2 + i % 2 * kSliceRuns / 2 : own * kSliceRuns + i, acc);
      }
      for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
        const auto token_scale = as<Floats>(
            Isa::load_first(reinterpret_cast<const uint8_t*>(header(t).scales + sub_block)));
        out[t][v] = Isa::in_order(Isa::fma_by_first(
            to_floats<Isa>(acc[t][v]) * multiplier(slice, v), token_scale, out[t][v]));
      });
    }
  }

  TB_INLINE void add_run(int64_t sub_block, int run, Ints (&acc)[Tokens][kVectors]) const {
    const SubBlock reader(sub_block);
    const uint8_t* const runs = panel_ + channel_ % kPanelChannels * kRunBytes;
    const uint8_t* const steps =
        x_ + sizeof(TokenHeader) + sub_block * kSubBlockColumns + run / Isa::kLanes * Isa::kBytes;
    for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
      const Ints weights = SubBlock::step(reader.run(runs + v * Isa::kBytes, run), 0);
      acc[t][v] = Isa::dot_by_lane(acc[t][v], weights, load<Ints>(steps + t * Traits::kTokenBytes),
                                   run % Isa::kLanes);
    });
  }

  [[nodiscard]] TB_INLINE Floats multiplier(int64_t slice, int vector) const {
    if constexpr (reads_own_scales<SubBlock, Tokens>()) {
      using F = typename SubBlock::Format;
      static_assert(kChannels == kPanelChannels && Traits::kSubBlockSlices == 1);
      return read_half<Isa, F, gguf::PanelRow<F>{0}.scale(0).low.byte>(
          panel_ + slice * SubBlock::kPanelBytes, vector * Isa::kLanes);
    } else {
      return load<Floats>(&scales_.multipliers[slice][channel_ + vector * Isa::kLanes]);
    }
  }

  const ChunkScales& scales_;
  const uint8_t* x_;
  const uint8_t* panel_;
  const uint8_t* ahead_;
  uint64_t channel_;
};

template <class SubBlock, int Tokens>
void gguf_sdot_microkernel(const GgufMicroTile& tile) {
  using Traits = typename SubBlock::Traits;
  using Strip = SdotStrip<SubBlock, Tokens>;
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Strip::kChannels) {
    if constexpr (SubBlock::kIsExpanded) {
      prefetch_share<Strip::kChannels, Tokens * Traits::kTokenBytes>(tile, channel);
    } else if constexpr (!reads_own_scales<SubBlock, Tokens>()) {
      for (int lane = 0; lane < Strip::kChannels; lane += Traits::Isa::kLanes)
        read_scales<typename Traits::Dot, typename SubBlock::Format>(tile.w, channel + lane);
    }
    Strip(tile, channel).multiply(tile.w.sub_blocks, tile.acc);
  }
  if (tile.offset_groups > 0) add_offsets<typename Traits::Isa, Tokens, Traits::kTokenBytes>(tile);
}

}  // namespace tightbit::cpu
