// The microkernel of one or two tokens by NVFP4 or MXFP4. A block is so short that widening its
// scale apart, and adding its sum to memory, would cost half as much as its products. So this loop
// reads the scales' own bytes, and keeps the accumulators in registers while the tokens' scales
// stay the same.
#pragma once

#include "cpu/simd/matmul/microkernel.h"
#include "cpu/simd/scale_entries.h"

namespace tightbit::cpu {

/// Scales that are all normal. They are used without their rebias, and so are too small by kFactor.
template <class Isa, ScaleCoding Coding>
struct NormalScales {
  static constexpr float kFactor = power_of_two(kScaleRebias<Coding> >> kFloatMantissaBits);
  const uint8_t* codes;

  TB_INLINE typename Isa::Floats operator[](int64_t entry) const {
    return as<typename Isa::Floats>(moved_scales<Isa, Coding>(codes + entry));
  }
};

/// Any scales, once they are floats. Powers of two aside, the accumulators are the same.
template <class Isa>
struct WidenedScales {
  static constexpr float kFactor = 1.0F;
  const float* values;

  TB_INLINE typename Isa::Floats operator[](int64_t entry) const {
    return load<typename Isa::Floats>(values + entry);
  }
};

template <class Decode, class F, int Tokens>
class Fp4Strip {
  using Dot = typename Decode::Dot;
  using Isa = typename Dot::Isa;
  using Floats = typename Isa::Floats;
  static constexpr int kVectors = Isa::kRegisters >= 32 ? 4 : 4 / Tokens;
  static constexpr int kPanelVectors = kPanelChannels / Isa::kLanes;
  static constexpr int kPanels = kVectors / kPanelVectors;
  static constexpr int kBlockRuns = F::kFormat.block_size / kRunNibbles;
  static constexpr int kRunStepBytes = Decode::kSteps * kStepBytes;
  /// An E8M0 scale can be so large that a sum overflows without the token's.
  static constexpr bool kTokenScaleFirst = F::kScaleCoding == ScaleCoding::e8m0;

 public:
  static constexpr int kChannels = kVectors * Isa::kLanes;

  template <class Scales>
  TB_INLINE static void multiply(const MicroTile& tile, const Scales& scales, int channel) {
    const int64_t blocks = tile.w.runs / kBlockRuns;
    const TokenSegment* tokens = tile.segments;
    const uint8_t* x = tile.x;
    const uint8_t* lines[kPanels];
    const uint8_t* ahead[kPanels];
    TB_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      lines[p] = tile.w.panels[channel / kPanelChannels + p];
      ahead[p] = tile.ahead[channel / kPanelChannels + p];
    }

    for (int64_t block = 0; block < blocks;) {
      Floats out[Tokens][kVectors] = {};
      const TokenSegment* const first = tokens;
      const int64_t end = min_of<int64_t>(block + tile.alike_segments, blocks);
      do {
        prefetch(tile.scales_ahead, block * kGroupChannels);
        typename Dot::Acc acc[Tokens][kVectors];
        for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
          acc[t][v] = as<typename Dot::Acc>(splat<typename Isa::Ints>(tokens[t].start));
        });
        TB_UNROLL
        for (int run = 0; run < kBlockRuns; ++run, x += kRunStepBytes) {
          TB_UNROLL
          for (const uint8_t* panel : ahead)
            prefetch_here(panel, (block * kBlockRuns + run) * kLineBytes);
          add_run(Decode{}, acc, lines, tile.w, 0, x);
          TB_UNROLL
          for (const uint8_t*& line : lines) line += kLineBytes;
        }
        for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
          Floats sum = Dot::value(acc[t][v]);
          if constexpr (kTokenScaleFirst) sum *= first[t].scale;
          const Floats scale = scales[block * kGroupChannels + channel + v * Isa::kLanes];
          out[t][v] = Isa::in_order(Isa::fma(sum, scale, out[t][v]));
        });
        tokens += Tokens;
      } while (++block != end);

      for_each_accumulator([&](int t, int v) TB_INLINE_LAMBDA {
        float* to = static_cast<float*>(tile.acc) + t * kGroupChannels + channel + v * Isa::kLanes;
        const auto token_scale = splat<Floats>(kTokenScaleFirst ? 1.0F : first[t].scale);
        store(to, Isa::fma(out[t][v] * Scales::kFactor, token_scale, load<Floats>(to)));
      });
    }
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
};

/// The micro-tile must have all the product's tokens, and each of its segments must be a block.
template <class Decode, class F, int Tokens>
void fp4_microkernel(const MicroTile& tile) {
  using Isa = typename Decode::Isa;
  using Strip = Fp4Strip<Decode, F, Tokens>;
  const auto multiply = [&](const auto& scales) TB_INLINE_LAMBDA {
    TB_NO_UNROLL
    for (int channel = 0; channel < kGroupChannels; channel += Strip::kChannels)
      Strip::multiply(tile, scales, channel);
  };
  const uint8_t* const codes = tile.w.scale_codes;
  const int blocks = tile.w.runs * kRunNibbles / F::kFormat.block_size;
  if (__builtin_expect(are_normal_scales<Isa, F::kScaleCoding>(codes, blocks), 1))
    return multiply(NormalScales<Isa, F::kScaleCoding>{codes});
  alignas(kLineBytes) float values[kNibbleChunkColumns / F::kFormat.block_size * kGroupChannels];
  widen_scales<Isa, F::kScaleCoding>(codes, blocks * kGroupChannels, values, codes);
  multiply(WidenedScales<Isa>{values});
}

}  // namespace tightbit::cpu
