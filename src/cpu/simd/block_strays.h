// The products of a split token's strays with GGUF's blocks.
#pragma once

#include "cpu/simd/block_tile.h"

namespace tightbit::cpu {

/// See BlockKernels::add_stray. Each weight gets the value that `dequantize` gives.
template <class Dot, class F>
void add_block_stray(const BlockChunk& chunk, Stray stray, float* sums) {
  using Isa = typename Dot::Isa;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Rules = BlockRules<Dot, F>;
  static_assert(Dot::kIsUnsigned);
  const BlockChunk w = chunk;
  const DirectSlab<Dot, F> slab(stray.column / kSlabColumns);
  const int run = stray.column % kSlabColumns / kRunBytes;
  const uint32_t* const multipliers = w.scales->multipliers[stray.column / Rules::kSpanColumns];
  TB_NO_UNROLL
  for (int channel = 0; channel < kGroupChannels; channel += Isa::kLanes) {
    const Ints raised =
        Isa::unsigned_byte(slab.run(first_run(w.panels, channel), run), stray.column % kRunBytes);
    const Ints levels = (raised - Rules::kOrigin) * Rules::kUnit;
    Floats weights;
    if constexpr (Rules::kScaled == Scaled::by_sub_scales) {
      const Ints steps = Isa::word_products(levels & 0xFFFF, load<Ints>(multipliers + channel));
      weights = to_floats<Isa>(steps) * load<Floats>(&w.scales->scales[channel]);
    } else {
      weights = to_floats<Isa>(levels) * load<Floats>(multipliers + channel);
    }
    if constexpr (gguf::kHasOffset<F>)
      weights += load<Floats>(&w.scales->offsets[stray.column / F::kGroup][channel]);
    store(sums + channel,
          Isa::fma(weights, splat<Floats>(stray.value), load<Floats>(sums + channel)));
  }
}

}  // namespace tightbit::cpu
