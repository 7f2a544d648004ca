// AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.h"

namespace tightbit::cpu {

struct Avx2Base : Register<32> {
  static constexpr int kRegisters = 16;
  static constexpr bool kHasByteDot = false;
  static constexpr bool kHasBf16Dot = false;
  static constexpr bool kHasByteLookup = true;
  static constexpr bool kDecodesByBytes = true;

  template <class V>
  TB_INLINE static __m256i raw(V vector) {
    return as<__m256i>(vector);
  }

  TB_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  TB_INLINE static Floats bounded(Floats values, Floats lowest, Floats highest) {
    return _mm256_min_ps(_mm256_max_ps(values, lowest), highest);
  }

  // Unpacking stays within each 16 bytes, so a second shuffle joins the right halves.
  template <int Halves>
  TB_INLINE static Ints zip(Ints a, Ints b) {
    return as<Ints>(_mm256_permute2x128_si256(_mm256_unpacklo_epi32(raw(a), raw(b)),
                                              _mm256_unpackhi_epi32(raw(a), raw(b)), Halves));
  }
  TB_INLINE static Ints zip_low(Ints a, Ints b) { return zip<0x20>(a, b); }
  TB_INLINE static Ints zip_high(Ints a, Ints b) { return zip<0x31>(a, b); }

  TB_INLINE static Unzipped unzip(Ints ints) {
    const __m256i words =
        _mm256_permute4x64_epi64(raw(order_for_zip(ints)), _MM_SHUFFLE(3, 1, 2, 0));
    return {as<HalfWords>(_mm256_castsi256_si128(words)),
            as<HalfWords>(_mm256_extracti128_si256(words, 1))};
  }

  /// An index is a low nibble. One with its top bit set gives zero.
  TB_INLINE static Uchars look_up(const uint8_t (&table)[16], Uchars indices) {
    return as<Uchars>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), raw(indices)));
  }
  /// Makes `look_up` give zero for each byte above 15.
  TB_INLINE static Uchars index_or_none(Uchars bytes) {
    return as<Uchars>(_mm256_adds_epu8(raw(bytes), _mm256_set1_epi8(0x70)));
  }

  TB_INLINE static bool any_top_bit(Uchars bytes) { return _mm256_movemask_epi8(raw(bytes)) != 0; }
  TB_INLINE static Ints unsigned_byte(Ints lanes, int byte) {
    if (byte == 0) return lanes & 0xFF;
    const Ints firsts{0, 4, 8, 12, 0, 4, 8, 12};
    return as<Ints>(_mm256_shuffle_epi8(raw(lanes), raw((firsts + byte) | ~0xFF)));
  }

  /// After `order_for_zip`, `zip_bytes` makes words of each lane's first or second pair of bytes.
  TB_INLINE static Uchars order_for_zip(Ints runs) {
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    return as<Uchars>(_mm256_shuffle_epi8(raw(runs), order));
  }
  TB_INLINE static Ints zip_bytes(Uchars low, Uchars high, int pair) {
    return as<Ints>(pair == 0 ? _mm256_unpacklo_epi8(raw(low), raw(high))
                              : _mm256_unpackhi_epi8(raw(low), raw(high)));
  }

  TB_INLINE static Ints load_bytes(const uint8_t* from) {
    return as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  }
  TB_INLINE static Ints load_words(const uint16_t* from) {
    return as<Ints>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }
  TB_INLINE static HalfWords load_byte_words(const uint8_t* from) {
    return as<HalfWords>(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
  }
  TB_INLINE static Words load_signed_words(const uint8_t* from) {
    return as<Words>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
  }
  TB_INLINE static void store_bytes(uint8_t* to, Ints ints) {
    const __m256i bytes = _mm256_shuffle_epi8(raw(ints), _mm256_set1_epi32(0x0C080400));
    store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
                                                   _mm256_extracti128_si256(bytes, 1))));
  }
  TB_INLINE static Longs load_byte_longs(const uint8_t* from) {
    return as<Longs>(_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(load<int32_t>(from))));
  }
  TB_INLINE static void store_long_bytes(uint8_t* to, Longs longs) {
    const __m256i bytes = _mm256_shuffle_epi8(raw(longs), _mm256_set1_epi16(0x0800));
    store(to, _mm_cvtsi128_si32(_mm_unpacklo_epi16(_mm256_castsi256_si128(bytes),
                                                   _mm256_extracti128_si256(bytes, 1))));
  }

  TB_INLINE static Floats widen_fp16(HalfWords halves) {
    return _mm256_cvtph_ps(as<__m128i>(halves));
  }
  TB_INLINE static HalfWords narrow_fp16(Floats values) {
    return as<HalfWords>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  TB_INLINE static Ints dot_words(Ints sum, Ints a, Ints b) {
    return sum + as<Ints>(_mm256_madd_epi16(raw(a), raw(b)));
  }
  TB_INLINE static Ints add_word_products(Ints sum, Words a, Ints b) {
    return dot_words(sum, as<Ints>(a), b);
  }
  TB_INLINE static Ints repeat_word(Ints lanes, int word) {
    const Ints firsts{0, 4, 8, 12, 0, 4, 8, 12};
    return as<Ints>(
        _mm256_shuffle_epi8(raw(lanes), raw((firsts + 2 * word) * 0x01010101 + 0x01000100)));
  }
  /// Left alone, GCC makes all the products of an unrolled loop before it adds any, and spills
  /// them. It also reads an operand from memory again for each use.
  template <class V>
  TB_INLINE static V in_order(V sum) {
    asm("" : "+x"(sum));
    return sum;
  }
  TB_INLINE static Words dot_byte_pairs(Ints unsigned_bytes, Ints signed_bytes) {
    return as<Words>(_mm256_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes)));
  }
  TB_INLINE static Ints add_word_pairs(Words words) {
    return as<Ints>(_mm256_madd_epi16(raw(words), _mm256_set1_epi16(1)));
  }
};

}  // namespace tightbit::cpu
