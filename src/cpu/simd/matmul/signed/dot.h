// Arm's `sdot`, which multiplies signed bytes by signed bytes, and its decoders.
#pragma once

#include "cpu/simd/matmul/nibble_decoders.h"

namespace tightbit::cpu {

/// Four bytes by four. If `Raised`, the weights are from 0 to 127, which saves giving small codes
/// their sign.
template <class Isa, bool Raised>
struct SignedDot : DotBase<Isa, typename Isa::Ints, 4> {
  using Ints = typename Isa::Ints;
  static constexpr bool kIsUnsigned = Raised;

  TB_INLINE static Ints load_step(const uint8_t* x) { return Isa::load_first(x); }
  TB_INLINE static Ints add(Ints sum, Ints w, Ints x) { return Isa::dot_by_lane(sum, w, x, 0); }
};

template <class Isa>
struct Decoder<SignedDot<Isa, false>, Int8> : DecoderBase<SignedDot<Isa, false>> {
  using Ints = typename Isa::Ints;

  TB_INLINE Ints operator()(Ints runs, int /*step*/) const { return runs; }
};

/// The accumulators have 32 bits, so the codes need not be negated.
template <class Isa>
struct Decoder<SignedDot<Isa, true>, Int4> : NibbleDecoder<SignedDot<Isa, true>, Int4> {
  using Ints = typename Isa::Ints;
  static constexpr int kOffset = kNibbleOrigin;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    return as<Ints>(this->nibbles(runs, step));
  }
};

}  // namespace tightbit::cpu
