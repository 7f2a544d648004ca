// Dequantizing to bf16, a vector of words at a time. Small floats are looked up. Within fp32's
// normal range, doubling a code's value doubles each product and its rounding. So only a block's
// few mantissas are multiplied by its scale, and a code's exponent is added to its mantissa's
// product as an integer.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

/// Whether the scales are positive, and keep the products of every code but zero normal.
TB_INLINE bool cannot_underflow(const Scalings& scalings, int64_t blocks, float global_scale) {
  constexpr float kLeast = 0x1p-100F;
  int too_small = 0;
  for (int64_t i = 0; i < blocks; ++i)
    too_small |= (scalings.scales[i] < kLeast) | (scalings.scales[i] * global_scale < kLeast);
  return too_small == 0;
}

template <class Isa>
class WordWriter {
 public:
  TB_INLINE WordWriter(uint16_t* out, bool streams) : out_(out), streams_(streams) {}

  TB_INLINE void write(typename Isa::Words words) {
    if (streams_) {
      Isa::stream(out_, words);
    } else {
      prefetch(out_, kDequantizeLookahead);
      store(out_, words);
    }
    out_ += 2 * Isa::kLanes;
  }

 private:
  uint16_t* out_;
  bool streams_;
};

/// INT8 codes are converted as the high words of their lanes. Adding and subtracting a multiple of
/// a product's binade rounds it to bf16. Returns whether the scalings suit that.
template <class Isa>
TB_INLINE bool scale_bytes(const uint8_t* codes, int64_t block, int64_t blocks,
                           const Scalings& scalings, WordWriter<Isa> out) {
  using Floats = typename Isa::Floats;
  using Uints = typename Isa::Uints;
  constexpr int kVectors = Isa::kBytes / Isa::kLanes;
  constexpr float kLargestScale = 0x1p90F;
  constexpr float kRounding = 0x1.8p16F;
  for (int64_t i = 0; i < blocks; ++i) {
    const int32_t zero_point = scalings.zero_points[i];
    if (scalings.scales[i] > kLargestScale || zero_point < INT16_MIN / 2 ||
        zero_point > INT16_MAX / 2)
      return false;
    const auto scale = splat<Floats>(scalings.scales[i] * 0x1p-16F);
    const uint8_t* const end = codes + block;
    do {
      prefetch(codes, kDequantizeLookahead);
      // Each stage is done for all the vectors, so that short schedulers find work while they wait.
      Floats values[kVectors];
      const auto stage = [&](const auto& next) TB_INLINE_LAMBDA {
        TB_UNROLL
        for (int v = 0; v < kVectors; ++v) values[v] = Isa::in_order(next(v));
      };
      stage([&](int v) TB_INLINE_LAMBDA {
        const auto pairs = as<Uints>(Isa::load_signed_words(codes + v / 2 * 2 * Isa::kLanes) -
                                     static_cast<uint16_t>(zero_point));
        return to_floats<Isa>(
            as<typename Isa::Ints>(v % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000U));
      });
      stage([&](int v) TB_INLINE_LAMBDA { return values[v] * scale; });
      Floats binades[kVectors];
      stage([&](int v) TB_INLINE_LAMBDA {
        binades[v] = as<Floats>(as<Uints>(values[v]) & kFloatInfinityBits);
        return Isa::fma(binades[v], splat<Floats>(kRounding), values[v]);
      });
      stage([&](int v) TB_INLINE_LAMBDA {
        return Isa::fma(binades[v], splat<Floats>(-kRounding), values[v]);
      });
      TB_UNROLL
      for (int v = 0; v < kVectors; v += 2)
        out.write(as<typename Isa::Words>(as<Uints>(values[v]) >> 16 | as<Uints>(values[v + 1])));
    } while ((codes += Isa::kBytes) != end);
  }
  return true;
}

/// E2M1 has two mantissas, whose products are made for many blocks at once.
template <class Isa>
TB_INLINE void look_up_nibbles(const uint8_t* codes, int64_t block, int64_t blocks,
                               const Scalings& scalings, float global_scale, WordWriter<Isa> out) {
  using Words = typename Isa::Words;
  constexpr int kWords = 2 * Isa::kLanes;
  uint16_t products[2 * kMaxBlocks];
  for (int64_t i = 0; i < blocks; i += Isa::kLanes) {
    const auto scales =
        load_up_to<typename Isa::Floats>(scalings.scales + i, (blocks - i) * sizeof(float));
    store_pairs<Isa, BFloat16>(products + 2 * i, scales * global_scale,
                               1.5F * scales * global_scale);
  }

  // These give `shuffle_words` the product for each magnitude, and then its exponent.
  constexpr uint16_t kNone = 0x8080;
  constexpr uint16_t kOne = 0x0100;
  constexpr uint16_t kNext = 0x0202;
  constexpr uint16_t kMore = kOne + kNext;
  constexpr uint16_t kTwice = 1 << kBf16MantissaBits;
  constexpr auto kHalf = static_cast<uint16_t>(-kTwice);
  const Words mantissas = Isa::repeated({kNone, kOne, kOne, kMore, kOne, kMore, kOne, kMore});
  const Words exponents = Isa::repeated({0, kHalf, 0, 0, kTwice, kTwice, 2 * kTwice, 2 * kTwice});
  const auto write = [&](typename Isa::Ints both, int64_t values) TB_INLINE_LAMBDA {
    const Words magnitudes = Isa::shuffle_words(as<Words>(both), mantissas) + exponents;
    const uint8_t* const end = codes + values / 2;
    do {
      prefetch(codes, kDequantizeLookahead);
      const Words nibbles = Isa::load_top_nibbles(codes);
      out.write(Isa::shuffle_words(magnitudes, (nibbles >> 12) * kNext + kOne) |
                (nibbles & 0x8000));
    } while ((codes += kWords / 2) != end);
  };
  if constexpr (kHasHalfBlocks<Isa>) {
    if (block < kWords) {
      for (int64_t i = 0; i < blocks; i += 2) write(Isa::load_to_halves(products + 2 * i), kWords);
      return;
    }
  }
  for (int64_t i = 0; i < blocks; ++i)
    write(splat<typename Isa::Ints>(load<int32_t>(products + 2 * i)), block);
}

/// A block of FP8 has a table of the first 16 codes, which hold the subnormals and the least
/// binade. Returns whether all the codes were finite, which the result needs.
template <class Isa, class Element>
TB_INLINE bool look_up_bytes(const uint8_t* codes, int64_t block, int64_t blocks,
                             const Scalings& scalings, float global_scale, WordWriter<Isa> out) {
  using Bytes = typename Isa::Uchars;
  using Words = typename Isa::Words;
  constexpr uint8_t kLeastNormal = Element::kMinNormalCode;
  constexpr int kTableVectors = kNibbles / Isa::kLanes;
  typename Isa::Floats values[kTableVectors];
  TB_UNROLL
  for (int i = 0; i < kNibbles; ++i) values[i / Isa::kLanes][i % Isa::kLanes] = Element::decode(i);

  Bytes largest{};
  for (int64_t i = 0; i < blocks; ++i) {
    typename Isa::Uints products[kTableVectors];
    TB_UNROLL
    for (int v = 0; v < kTableVectors; ++v)
      products[v] = round_to_bf16<Isa>(values[v] * scalings.scales[i] * global_scale);
    const auto [low_bytes, high_bytes] = Isa::tables_of_high_words(products);
    const uint8_t* const end = codes + block;
    do {
      prefetch(codes, kDequantizeLookahead);
      const Bytes bytes = Isa::load_for_zip(codes);
      const Bytes magnitudes = bytes & uint8_t{Element::kMagnitudeMask};
      largest = max_of(largest, magnitudes);
      const Bytes entries = min_of(magnitudes, (bytes & (kLeastNormal - 1)) | kLeastNormal);
      const Bytes low = Isa::shuffle_bytes(low_bytes, entries);
      const Bytes high = Isa::shuffle_bytes(high_bytes, entries) | (bytes ^ magnitudes);
      TB_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto binades = as<Words>(Isa::zip_bytes(magnitudes - entries, Bytes{}, half));
        out.write(as<Words>(Isa::zip_bytes(low, high, half)) +
                  (binades << (kBf16MantissaBits - Element::kMantissaBits)));
      }
    } while ((codes += Isa::kBytes) != end);
  }
  return !Isa::any_top_bit(as<Bytes>(largest > uint8_t{Element::kMaxCode}));
}

/// Dequantizes a row segment's whole blocks, of which none may overflow, and returns their number.
/// That is zero if the blocks do not suit, or if a scale or a code needs more care than this takes.
template <class Isa, class F>
TB_INLINE int64_t dequantize_words(const uint8_t* codes, RowSegment segment,
                                   const Scalings& scalings, float global_scale, uint16_t* values) {
  const int64_t block = min_of(segment.block, segment.count);
  constexpr int kStep = Isa::kBytes / kCodesInByte<F>;
  const bool is_half = kHasHalfBlocks<Isa> && F::kCodeBits == 4 && block == kStep / 2;
  const int64_t blocks = is_half ? segment.count / kStep * 2 : segment.count / block;
  if ((!is_half && block % kStep != 0) || !cannot_underflow(scalings, blocks, global_scale))
    return 0;
  const WordWriter<Isa> out(values, segment.streams);
  bool is_done = false;
  if constexpr (F::kIsInteger) {
    if constexpr (F::kCodeBits == 8)
      is_done = global_scale == 1.0F && scale_bytes<Isa>(codes, block, blocks, scalings, out);
  } else if constexpr (F::kCodeBits == 4) {
    look_up_nibbles<Isa>(codes, block, blocks, scalings, global_scale, out);
    is_done = true;
  } else if constexpr (F::Element::kSpecials != Specials::nan_negative_zero) {
    is_done =
        look_up_bytes<Isa, typename F::Element>(codes, block, blocks, scalings, global_scale, out);
  }
  return is_done ? blocks : 0;
}

}  // namespace tightbit::cpu
