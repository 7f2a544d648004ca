// AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.h"

namespace tightbit::cpu {
namespace {

struct Avx2 : Register<32> {
  static constexpr int kRegisters = 16;
  static constexpr bool kHasByteLookup = true;
  static constexpr bool kHasPairDot = true;
  static constexpr bool kDecodesByBytes = true;
  static constexpr bool kPacks = true;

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
  TB_INLINE static Uints load_unsigned_bytes(const uint8_t* from) {
    return as<Uints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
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

  /// Two vectors that between them hold all the lanes of a and b: first a's in their low halves
  /// and b's in their high ones, and in later rounds by turns within each half.
  TB_INLINE static Ints fold(Ints a, Ints b, bool is_first, int part) {
    if (is_first) {
      return as<Ints>(part == 0 ? _mm256_blend_epi32(raw(a), raw(b), 0xF0)
                                : _mm256_permute2x128_si256(raw(a), raw(b), 0x21));
    }
    return as<Ints>(part == 0 ? _mm256_unpacklo_epi32(raw(a), raw(b))
                              : _mm256_unpackhi_epi32(raw(a), raw(b)));
  }

  // Packing saturates, and fills each half of its result from the same half of both operands.
  TB_INLINE static Shorts pack_words(Ints a, Ints b) {
    return as<Shorts>(_mm256_packs_epi32(raw(a), raw(b)));
  }
  TB_INLINE static Chars pack_bytes(Shorts a, Shorts b) {
    return as<Chars>(_mm256_packs_epi16(raw(a), raw(b)));
  }
  /// The words that come from one operand of `pack_words`.
  TB_INLINE static HalfWords words_for_packing(Shorts words, int operand) {
    const __m256i sorted = _mm256_permute4x64_epi64(raw(words), _MM_SHUFFLE(3, 1, 2, 0));
    return as<HalfWords>(operand == 0 ? _mm256_castsi256_si128(sorted)
                                      : _mm256_extracti128_si256(sorted, 1));
  }
  /// The same, each as the high word of a lane.
  TB_INLINE static Ints raise_for_packing(Shorts words, int operand) {
    return as<Ints>(operand == 0 ? _mm256_unpacklo_epi16(__m256i{}, raw(words))
                                 : _mm256_unpackhi_epi16(__m256i{}, raw(words)));
  }
  /// Writes past the caches, to an address that is a multiple of kBytes.
  template <class V>
  TB_INLINE static void stream(void* to, V vector) {
    _mm256_stream_si256(static_cast<__m256i*>(to), raw(vector));
  }
  /// Stores codes from `pack_bytes`: those of its first operand, and then those of its second.
  /// Whole bytes can be streamed.
  template <int CodeBits>
  TB_INLINE static void store_packed(uint8_t* to, Chars codes, bool streams) {
    if constexpr (CodeBits == 4) {
      const __m256i pairs = _mm256_maddubs_epi16(raw(codes), _mm256_set1_epi16(0x1001));
      store(to, _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(
                    _mm256_packus_epi16(pairs, pairs), raw(Ints{0, 4, 1, 5}))));
    } else {
      const __m256i ordered = _mm256_permute4x64_epi64(raw(codes), _MM_SHUFFLE(3, 1, 2, 0));
      if (streams) return stream(to, ordered);
      store(to, ordered);
    }
  }
  /// Ties go to even. What is no int32 gives the least one.
  TB_INLINE static Ints round_to_ints(Floats values) {
    return as<Ints>(_mm256_cvtps_epi32(values));
  }
  TB_INLINE static Shorts add_saturating(Shorts a, Shorts b) {
    return as<Shorts>(_mm256_adds_epi16(raw(a), raw(b)));
  }

  /// Each half of `tables` serves the same half of the indices, as in `look_up`.
  TB_INLINE static Uchars shuffle_bytes(Uchars tables, Uchars indices) {
    return as<Uchars>(_mm256_shuffle_epi8(raw(tables), raw(indices)));
  }
  /// Each word of the indices names the two bytes of a word.
  TB_INLINE static Words shuffle_words(Words tables, Words indices) {
    return as<Words>(_mm256_shuffle_epi8(raw(tables), raw(indices)));
  }
  TB_INLINE static Words repeated(const uint16_t (&words)[8]) {
    return as<Words>(_mm256_broadcastsi128_si256(load<__m128i>(words)));
  }
  /// For `shuffle_bytes`: the two bytes of the high word of each lane.
  TB_INLINE static ByteTables tables_of_high_words(const Uints (&lanes)[2]) {
    const Words order = repeated({0x0602, 0x0E0A, 0x0703, 0x0F0B});
    const __m256i both = _mm256_unpacklo_epi64(raw(shuffle_words(as<Words>(lanes[0]), order)),
                                               raw(shuffle_words(as<Words>(lanes[1]), order)));
    const Ints lows{0, 4, 2, 6, 0, 4, 2, 6};
    return {as<Uchars>(_mm256_permutevar8x32_epi32(both, raw(lows))),
            as<Uchars>(_mm256_permutevar8x32_epi32(both, raw(lows + 1)))};
  }
  /// Bytes of which `zip_bytes` makes words in the order of memory.
  TB_INLINE static Uchars load_for_zip(const uint8_t* from) {
    return as<Uchars>(_mm256_permute4x64_epi64(load<__m256i>(from), _MM_SHUFFLE(3, 1, 2, 0)));
  }
  /// Each of 16 nibbles, as the top of a word.
  TB_INLINE static Words load_top_nibbles(const uint8_t* from) {
    const Ints order = Ints{0, 1, 2, 3, 4, 5, 6, 7} * 0x01010101;
    return shuffle_words(as<Words>(splat<Longs>(load<uint64_t>(from))), as<Words>(order)) *
           as<Words>(splat<Ints>(0x00010010));
  }

  TB_INLINE static Floats widen_fp16(HalfWords halves) {
    return _mm256_cvtph_ps(as<__m128i>(halves));
  }
  TB_INLINE static HalfWords narrow_fp16(Floats values) {
    return as<HalfWords>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  TB_INLINE static Ints word_products(Ints a, Ints b) {
    return as<Ints>(_mm256_madd_epi16(raw(a), raw(b)));
  }
  TB_INLINE static Ints dot_wide_words(Ints sum, Ints a, Ints b) { return dot_words(sum, a, b); }
  TB_INLINE static Ints dot_words(Ints sum, Ints a, Ints b) { return sum + word_products(a, b); }
  TB_INLINE static Ints add_word_products(Ints sum, Words a, Ints b) {
    return dot_words(sum, as<Ints>(a), b);
  }
  TB_INLINE static Ints repeat_word(Ints lanes, int word) {
    const Ints firsts{0, 4, 8, 12, 0, 4, 8, 12};
    return as<Ints>(
        _mm256_shuffle_epi8(raw(lanes), raw((firsts + 2 * word) * 0x01010101 + 0x01000100)));
  }
  TB_INLINE static Ints repeat_byte(Ints lanes, int byte) {
    const Uints firsts{0, 4, 8, 12, 0, 4, 8, 12};
    return as<Ints>(_mm256_shuffle_epi8(raw(lanes), raw((firsts + byte) * 0x10001 + 0x80008000U)));
  }
  /// Left alone, GCC makes all the products of an unrolled loop before it adds any, and spills
  /// them. It also reads an operand from memory again for each use.
  template <class V>
  TB_INLINE static V in_order(V sum) {
    asm("" : "+x"(sum));
    return sum;
  }
  TB_INLINE static Words add_byte_pairs(Words sum, Ints unsigned_bytes, Ints signed_bytes) {
    return sum + as<Words>(_mm256_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes)));
  }
  TB_INLINE static Ints add_word_pairs(Words words) {
    return as<Ints>(_mm256_madd_epi16(raw(words), _mm256_set1_epi16(1)));
  }
};

}  // namespace
}  // namespace tightbit::cpu
