// Any processor: 16-byte vectors with no intrinsics, which the compiler maps to what there is.
#pragma once

#include "cpu/simd/vector.h"
#include "numeric/floats.h"

namespace tightbit::cpu {
namespace {

struct Portable : Register<16> {
  static constexpr int kRegisters = 16;
  using LaneBytes = Vector<uint8_t, kLanes>;

  TB_INLINE static Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
    for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
  }
  TB_INLINE static Floats bounded(Floats values, Floats lowest, Floats highest) {
    values = values > lowest ? values : lowest;
    return values < highest ? values : highest;
  }

  TB_INLINE static Ints zip_low(Ints a, Ints b) { return Ints{a[0], b[0], a[1], b[1]}; }
  TB_INLINE static Ints zip_high(Ints a, Ints b) { return Ints{a[2], b[2], a[3], b[3]}; }
  TB_INLINE static Unzipped unzip(Ints ints) {
    return {__builtin_convertvector(ints, HalfWords),
            __builtin_convertvector(ints >> 16, HalfWords)};
  }

  TB_INLINE static Ints load_bytes(const uint8_t* from) {
    return __builtin_convertvector(load<Vector<int8_t, kLanes>>(from), Ints);
  }
  TB_INLINE static Ints load_words(const uint16_t* from) {
    return __builtin_convertvector(load<HalfWords>(from), Ints);
  }
  TB_INLINE static HalfWords load_byte_words(const uint8_t* from) {
    return __builtin_convertvector(load<LaneBytes>(from), HalfWords);
  }
  TB_INLINE static Words load_signed_words(const uint8_t* from) {
    return as<Words>(__builtin_convertvector(load<Vector<int8_t, 2 * kLanes>>(from), Shorts));
  }
  TB_INLINE static void store_bytes(uint8_t* to, Ints ints) {
    store(to, __builtin_convertvector(ints, LaneBytes));
  }
  TB_INLINE static Longs load_byte_longs(const uint8_t* from) { return Longs{from[0], from[1]}; }
  TB_INLINE static void store_long_bytes(uint8_t* to, Longs longs) {
    for (int i = 0; i < kLanes / 2; ++i) to[i] = static_cast<uint8_t>(longs[i]);
  }

  TB_INLINE static Floats widen_fp16(HalfWords halves) {
    using Codec = Float16::Codec;
    constexpr int32_t kRebias = Codec::kRebias;
    const Ints codes = __builtin_convertvector(halves, Ints);
    const Ints magnitude = codes & int32_t{Codec::kMagnitudeMask};
    const Ints subnormal = as<Ints>(to_floats<Portable>(magnitude) * Codec::kMinSubnormal);
    // Moving the top exponent up twice makes it fp32's top exponent.
    const Ints normal = (magnitude << Codec::kDroppedBits) + kRebias +
                        ((magnitude > int32_t{Codec::kMaxCode}) & kRebias);
    const Ints bits = magnitude < int32_t{Codec::kMinNormalCode} ? subnormal : normal;
    return as<Floats>(as<Uints>(bits) | as<Uints>(codes ^ magnitude) << 16);
  }
  TB_INLINE static HalfWords narrow_fp16(Floats values) {
    Ints codes;
    for (int i = 0; i < kLanes; ++i) codes[i] = Float16::narrow(values[i]);
    return __builtin_convertvector(codes, HalfWords);
  }

  /// The words hold bytes, so each product fits a word.
  TB_INLINE static Ints dot_words(Ints sum, Ints a, Ints b) {
    return sum + add_word_pairs(as<Words>(a) * as<Words>(b));
  }
  TB_INLINE static Ints add_word_products(Ints sum, Words a, Ints b) {
    return sum + add_word_pairs(a) * (b >> 16);
  }
  TB_INLINE static Ints repeat_word(Ints lanes, int word) {
    const Uints low = as<Uints>(lanes) >> (16 * word) & 0xFFFF;
    return as<Ints>(low | low << 16);
  }
  TB_INLINE static Words add_byte_pairs(Words sum, Ints unsigned_bytes, Ints signed_bytes) {
    const auto a = as<Words>(unsigned_bytes);
    const auto b = as<Words>(signed_bytes);
    return sum + ((a & 0xFF) * as<Words>(as<Shorts>(b << 8) >> 8) +
                  (a >> 8) * as<Words>(as<Shorts>(b) >> 8));
  }
  TB_INLINE static Ints add_word_pairs(Words words) {
    return (as<Ints>(as<Uints>(words) << 16) >> 16) + (as<Ints>(words) >> 16);
  }
};

}  // namespace
}  // namespace tightbit::cpu
