// Encoding long blocks of bf16 to FP8, on words alone.
//
// Where the codes are normal, doubling a value adds one to its code's exponent. So a scale's whole
// effect is how it maps the 128 mantissas of one binade. Those are cut into 16 cells of 8, which
// are too narrow to hold two boundaries between codes. Each cell then has an addend that carries
// into the code's bits just at its boundary:
//
//   code = (magnitude + addends[cell] + origin) >> the mantissa bits that FP8 lacks
#pragma once

#include "cpu/simd/convert/encode_words.h"

namespace tightbit::cpu {

/// Wider vectors keep up with memory without it.
template <class Isa, class F, class T>
inline constexpr bool kGainsByCells =
    Isa::kBytes == 32 && T::kDType == DType::bfloat16 && F::kCodeBits == 8 && !F::kIsInteger;

template <class Isa, class F>
class CellTable {
  using Shorts = typename Isa::Shorts;
  using Encoder = FloatEncoder<Isa, F, BFloat16>;
  static constexpr int kCells = 16;
  static constexpr int kCellBits = 3;
  static constexpr int kShift = kBf16MantissaBits - F::Element::kMantissaBits;
  /// The first cell's addend. No other is this far from it.
  static constexpr int16_t kFirstAddend = 64;
  static_assert(sizeof(Shorts) == kCells * sizeof(int16_t));

 public:
  /// Encodes the binade above the scale's, with a cell in each lane.
  TB_INLINE CellTable(float scale, Divisor<Isa> divisor) {
    const auto binade =
        static_cast<int16_t>(((bits_of(scale) >> kFloatMantissaBits) + 1) << kBf16MantissaBits);
    const Shorts cells{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Shorts magnitudes = (cells << kCellBits) + binade;
    auto needed = splat<Shorts>(int16_t{INT16_MIN});
    for (int i = 0; i < 1 << kCellBits; ++i, magnitudes += 1)
      needed = max_of(needed, (Encoder::words(magnitudes, divisor) << kShift) - magnitudes);
    const auto base = static_cast<int16_t>(needed[0] - kFirstAddend);
    store(addends_, __builtin_convertvector(needed - base, Vector<uint8_t, kCells>));
    // The high byte of each word looks up the first addend too.
    origin_ = static_cast<uint16_t>(base - (kFirstAddend << 8));
  }

  /// The codes as if all were normal, and none saturated.
  [[nodiscard]] TB_INLINE Shorts words(Shorts magnitudes) const {
    using Words = typename Isa::Words;
    const auto cells = as<typename Isa::Uchars>(magnitudes >> kCellBits & (kCells - 1));
    return as<Shorts>(as<Words>(magnitudes) + origin_ + as<Words>(Isa::look_up(addends_, cells))) >>
           kShift;
  }

 private:
  uint8_t addends_[kCells];
  uint16_t origin_;
};

/// Like `encode_with`. Vectors that hold a subnormal code go the way of FloatEncoder.
template <class Isa, class F>
TB_INLINE int64_t encode_long_blocks(const uint16_t* x, RowSegment segment,
                                     const Scalings& scalings, uint8_t* codes) {
  using Shorts = typename Isa::Shorts;
  using Bytes = typename Isa::Uchars;
  using Element = typename F::Element;
  constexpr int kWords = 2 * Isa::kLanes;
  /// A shorter block would not repay its table.
  constexpr int kLeastBlock = 512;
  constexpr int8_t kLeastNormal = Element::kMinNormalCode;
  /// As if normal, a magnitude below this is less than half of the least subnormal.
  constexpr int8_t kLeastNonzero = -Element::kMantissaBits * kLeastNormal;
  const int64_t block = min_of(segment.block, segment.count);
  if (block < kLeastBlock || block % (2 * kWords) != 0) return 0;

  FloatEncoder<Isa, F, BFloat16> encoder;
  const int64_t blocks = segment.count / block;
  for (int64_t i = 0; i < blocks; ++i) {
    const float scale = scalings.scales[i];
    if (!suits_divisor(scale)) return 0;
    const auto divisor = Divisor<Isa>::of(splat<typename Isa::Floats>(scale));
    const CellTable<Isa, F> table(scale, divisor);
    const uint16_t* const end = x + block;
    do {
      prefetch(x, segment.lookahead);
      const auto a = load<Shorts>(x);
      const auto b = load<Shorts>(x + kWords);
      const Shorts first = encoder.magnitudes_of(a);
      const Shorts second = encoder.magnitudes_of(b);
      auto bytes = Isa::pack_bytes(table.words(first), table.words(second));
      const auto is_subnormal = (bytes >= kLeastNonzero) & (bytes < kLeastNormal);
      bytes = max_of(bytes, typename Isa::Chars{});
      if (__builtin_expect(Isa::any_top_bit(as<Bytes>(is_subnormal)), 0))
        bytes = Isa::pack_bytes(encoder.words(first, divisor), encoder.words(second, divisor));
      Isa::template store_packed<F::kCodeBits>(codes, encoder.codes(bytes, Isa::pack_bytes(a, b)),
                                               segment.streams);
      codes += 2 * kWords;
    } while ((x += 2 * kWords) != end);
  }
  return encoder.failed() ? 0 : blocks;
}

}  // namespace tightbit::cpu
