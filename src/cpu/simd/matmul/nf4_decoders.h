// The decoders of NF4: exactly to fp32, or for INT8 activations to 16-bit integers.
#pragma once

#include "cpu/simd/matmul/decoders.h"

namespace tightbit::cpu {

/// Bytes would be up to twice as fast, but would move some levels by 2%.
template <class Isa>
struct Decoder<WideWordDot<Isa>, Nf4> : DecoderBase<WideWordDot<Isa>, kRunNibbles> {
  using Ints = typename Isa::Ints;
  static constexpr float kQuantum = 1.0F / Nf4Codec<Isa>::kLargestWord;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    return Nf4Codec<Isa>::words(runs, step % 2, step / 2);
  }
};

template <class Isa>
struct Decoder<Fp32Dot<Isa>, Nf4> : DecoderBase<Fp32Dot<Isa>, kRunNibbles> {
  using Ints = typename Isa::Ints;
  using Uints = typename Isa::Uints;
  using Codec = Nf4Codec<Isa>;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    if constexpr (Isa::kDecodesByBytes && !Isa::kHasWideLookup) {
      const auto ordered = as<typename Isa::Words>(Isa::order_for_zip(runs));
      const auto codes = as<typename Isa::Uchars>(ordered >> (step % 2 * 4)) & 0x0F;
      const auto words = [&](int first) TB_INLINE_LAMBDA {
        return as<Uints>(Isa::zip_bytes(Codec::float_byte(codes, first),
                                        Codec::float_byte(codes, first + 1), step / 4));
      };
      return as<Ints>(step / 2 % 2 == 0 ? (words(0) & 0xFFFFU) | words(2) << 16
                                        : words(0) >> 16 | (words(2) & 0xFFFF0000U));
    } else {
      return as<Ints>(Codec::decode(as<Uints>(runs) >> (4 * step)));
    }
  }
};

}  // namespace tightbit::cpu
