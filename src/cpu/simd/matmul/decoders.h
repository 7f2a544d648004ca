// How a format's codes become the weights of a dot product: all that the microkernels know of it.
//
// A decoder is given a vector with one run in each lane. A run makes kSteps steps, and
// `decoder(runs, step)` gives one of them, exactly. The calls for one vector are inlined side by
// side, so the work that they share is done once.
#pragma once

#include "cpu/simd/matmul/dots.h"

namespace tightbit::cpu {

template <class DotProduct, int RunValues = kRunBytes>
struct DecoderBase {
  using Dot = DotProduct;
  using Isa = typename Dot::Isa;
  static constexpr int kRunValues = RunValues;
  static constexpr int kSteps = RunValues / Dot::kStepValues;
  static constexpr int kMaxSegmentColumns = kChunkSteps * Dot::kStepValues;
  /// A code's value is (weight - kOffset) * kQuantum. Only unsigned bytes need either.
  static constexpr int kOffset = 0;
  static constexpr float kQuantum = 1.0F;
  static constexpr bool kHasZeroPoints = false;
  static constexpr bool kIsExpanded = false;
  /// Whether there is a faster decoder, `Usual`, that takes only some codes.
  static constexpr bool kHasUsual = false;
};

/// Weights that `expand` has decoded already, to a line for each step of a run.
template <class Dot, int RunValues>
struct Expanded : DecoderBase<Dot, RunValues> {
  using Ints = typename Dot::Ints;
  static constexpr bool kIsExpanded = true;

  TB_INLINE Ints operator()(Ints steps, int /*step*/) const { return steps; }
};

/// Has the microkernels take zero points out: of fp32 weights, or of the accumulators of unsigned
/// ones.
template <class Decode>
struct WithZeroPoints : Decode {
  static constexpr bool kHasZeroPoints = true;
};

/// One fp32 from each lane, given the two bytes of its bf16 value after `order_for_zip`. Of the
/// odd bytes' values, only the bits in `Kept` count.
template <class Isa, uint32_t Kept = 0xFFFF0000U>
TB_INLINE typename Isa::Ints join_bytes(typename Isa::Uchars low, typename Isa::Uchars high,
                                        int byte) {
  const auto pair = as<typename Isa::Uints>(Isa::zip_bytes(low, high, byte / 2));
  return as<typename Isa::Ints>(byte % 2 == 0 ? pair << 16 : pair & Kept);
}

/// Left undefined for a pair that has no kernel.
template <class Dot, class F>
struct Decoder;

template <class Isa>
struct Decoder<ByteDot<Isa>, Int8> : DecoderBase<ByteDot<Isa>> {
  using Ints = typename Isa::Ints;
  static constexpr int kOffset = 128;

  TB_INLINE Ints operator()(Ints runs, int /*step*/) const {
    return runs ^ static_cast<int32_t>(0x80808080U);
  }
};

template <class Isa>
struct Decoder<WordDot<Isa>, Int8> : DecoderBase<WordDot<Isa>> {
  using Ints = typename Isa::Ints;

  TB_INLINE Ints operator()(Ints runs, int step) const { return WordDot<Isa>::extend(runs, step); }
};

template <class Isa>
struct Decoder<Fp32Dot<Isa>, Int8> : DecoderBase<Fp32Dot<Isa>> {
  using Ints = typename Isa::Ints;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    return as<Ints>(signed_byte<Isa>(runs, step));
  }
};

template <class Isa, class F>
  requires(F::kCodeBits == 8)
struct Decoder<Fp32Dot<Isa>, F> : DecoderBase<Fp32Dot<Isa>> {
  using Ints = typename Isa::Ints;
  using Codec = Fp8AsFp16<typename F::Element>;

  TB_INLINE Ints operator()(Ints runs, int step) const {
    const auto words = as<typename Isa::Words>(runs);
    const auto halves =
        Isa::unzip(as<Ints>(Codec::bits(step % 2 == 0 ? words << 8 : words & 0xFF00)));
    return as<Ints>(Codec::template widen<Isa>(step < 2 ? halves.low : halves.high));
  }
};

/// Builds the two bytes of each code's bf16 value with 16-entry lookups, which work on four times
/// as many codes at once as the conversion from fp16 does. The high nibble of a normal code gives
/// the high byte, and the low nibble is the top of the low byte. A second lookup mends the other
/// codes.
template <class Isa>
  requires(Isa::kDecodesByBytes)
struct Decoder<Fp32Dot<Isa>, Fp8E4m3> : DecoderBase<Fp32Dot<Isa>> {
  using Ints = typename Isa::Ints;
  using Bytes = typename Isa::Uchars;
  static constexpr int kEntries = 16;
  static constexpr bool kHasUsual = true;

  struct Tables {
    uint8_t high[kEntries] = {};
    /// What to flip, by magnitude plus one: NaN wraps to 0, and the subnormals follow it.
    uint8_t low_mends[kEntries] = {};
    uint8_t high_mends[kEntries] = {};
  };
  static constexpr Tables kTables = [] {
    const auto as_if_normal = [](uint32_t magnitude) {
      return (magnitude << E4m3::kDroppedBits) + E4m3::kRebias;
    };
    Tables tables;
    for (uint32_t i = 0; i < kEntries; ++i) {
      const uint32_t code = i << 4;
      tables.high[i] = as_if_normal(code & E4m3::kMagnitudeMask) >> 24 | (code & E4m3::kSignBit);
      const uint32_t magnitude = (i - 1) & E4m3::kMagnitudeMask;
      const uint32_t wrong =
          as_if_normal(magnitude) ^ __builtin_bit_cast(uint32_t, E4m3::decode(magnitude));
      tables.low_mends[i] = static_cast<uint8_t>(wrong >> 16);
      tables.high_mends[i] = static_cast<uint8_t>(wrong >> 24);
    }
    return tables;
  }();

  TB_INLINE Ints operator()(Ints runs, int step) const { return decode<true>(runs, step); }

  /// The decoder of normal codes. Among trained weights few others occur, so one token checks each
  /// run of a strip first, which costs less than mending does.
  struct Usual : DecoderBase<Fp32Dot<Isa>> {
    TB_INLINE Ints operator()(Ints runs, int step) const { return decode<false>(runs, step); }

    /// Whether it decodes every code of the vectors at `runs_of(v)`.
    template <int Vectors, class RunsOf>
    TB_INLINE static bool takes(const RunsOf& runs_of) {
      Bytes least = mend_of(load<Bytes>(runs_of(0)));
      TB_UNROLL
      for (int v = 1; v < Vectors; ++v) least = min_of(least, mend_of(load<Bytes>(runs_of(v))));
      return !Isa::any_top_bit(least - uint8_t{E4m3::kMinNormalCode + 1});
    }
  };

 private:
  TB_INLINE static Bytes mend_of(Bytes codes) {
    return (codes + 1) & uint8_t{E4m3::kMagnitudeMask};
  }

  template <bool Mends>
  TB_INLINE static Ints decode(Ints runs, int step) {
    const auto codes = as<Bytes>(Isa::order_for_zip(runs));
    const auto words = as<typename Isa::Words>(codes);
    // Each odd byte is left with a nibble of its neighbour, which joining drops.
    Bytes low = as<Bytes>(words << 4);
    Bytes high = Isa::look_up(kTables.high, as<Bytes>(words >> 4) & 0x0F);
    if constexpr (Mends) {
      const Bytes mend = Isa::index_or_none(mend_of(codes));
      low ^= Isa::look_up(kTables.low_mends, mend);
      high ^= Isa::look_up(kTables.high_mends, mend);
    }
    return join_bytes<Isa, 0xFFF00000U>(low, high, step);
  }
};

/// The two bytes of the bf16 value of each code from 0 to 127.
template <class Isa, class F>
struct Bf16Bytes {
  static constexpr int kCodes = 128;
  uint8_t low[kCodes] = {};
  uint8_t high[kCodes] = {};

  constexpr Bf16Bytes() {
    for (int code = 0; code < kCodes; ++code) {
      const uint32_t bits = __builtin_bit_cast(uint32_t, value(code));
      low[code] = static_cast<uint8_t>(bits >> 16);
      high[code] = static_cast<uint8_t>(bits >> 24);
    }
  }

  static constexpr float value(int code) {
    if constexpr (F::kIsInteger) {
      return static_cast<float>(code);
    } else {
      return F::Element::decode(code);
    }
  }
};

/// Looks up each magnitude's two bytes. Only the code 0x80 may be more than a sign and a magnitude:
/// it is -128 in INT8, and NaN in the FP8 formats that have no -0.
template <class Isa, class F>
  requires(F::kCodeBits == 8)
struct Decoder<Bf16Dot<Isa>, F> : DecoderBase<Bf16Dot<Isa>> {
  using Ints = typename Isa::Ints;
  using Chars = typename Isa::Chars;
  static constexpr Bf16Bytes<Isa, F> kBytes{};
  static constexpr int8_t kSign = -128;

  typename Isa::ByteTable low_bytes{kBytes.low};
  typename Isa::ByteTable high_bytes{kBytes.high};

  TB_INLINE Ints operator()(Ints runs, int step) const {
    const Chars codes = Isa::order_for_zip(runs);
    const Chars magnitudes = F::kIsInteger ? Isa::abs(codes) : codes;
    Chars low = low_bytes[magnitudes];
    Chars high = high_bytes[magnitudes] | (codes & kSign);
    if constexpr (F::kIsInteger) {
      constexpr auto kHighOfMinus128 = static_cast<int8_t>(0xC3);
      high = codes == kSign ? splat<Chars>(kHighOfMinus128) : high;
    } else if constexpr (F::Element::kSpecials == Specials::nan_negative_zero) {
      low |= codes == kSign;
      high |= codes == kSign;
    }
    return Isa::zip_bytes(low, high, step);
  }
};

}  // namespace tightbit::cpu
