// The products of a limb token's outliers with GGUF's blocks.
#pragma once

#include "cpu/simd/matmul/gguf_microkernel.h"

namespace tightbit::cpu {

/// See GgufKernels::add_outlier. Each weight gets the value that `dequantize` gives.
template <class Dot, class F>
void add_gguf_outlier(const GgufChunk& chunk, Outlier outlier, float* acc) {
  using Isa = typename Dot::Isa;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Rules = GgufRules<Dot, F>;
  static_assert(Dot::kStepValues == kRunBytes);
  const GgufChunk w = chunk;
  const DirectSubBlock<Dot, F> sub_block(outlier.column / kSubBlockColumns);
  const int run = outlier.column % kSubBlockColumns / kRunBytes;
  const uint32_t* const multipliers = w.scales->multipliers[outlier.column / Rules::kSliceColumns];
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    const Ints raised = Isa::unsigned_byte(sub_block.run(first_run(w.panels, channel), run),
                                           outlier.column % kRunBytes);
    const Ints levels =
        Dot::kIsUnsigned ? (raised - Rules::kOrigin) * Rules::kQuantum : (raised ^ 0x80) - 0x80;
    Floats weights;
    if constexpr (Rules::kScaled == Scaled::by_sub_scales) {
      const Ints steps = Isa::word_products(levels & 0xFFFF, load<Ints>(multipliers + channel));
      weights = to_floats<Isa>(steps) * load<Floats>(&w.scales->scales[channel]);
    } else {
      weights = to_floats<Isa>(levels) * load<Floats>(multipliers + channel);
    }
    if constexpr (gguf::kHasOffset<F>)
      weights += load<Floats>(&w.scales->offsets[outlier.column / F::kGroup][channel]);
    store(acc + channel,
          Isa::fma(weights, splat<Floats>(outlier.value), load<Floats>(acc + channel)));
  }
}

}  // namespace tightbit::cpu
