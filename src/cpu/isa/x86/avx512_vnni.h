// What both AVX-512 targets have: F, BW, VL, DQ and VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.h"

namespace tightbit::cpu {
namespace {

struct Avx512Vnni : Register<64> {
  static constexpr int kRegisters = 32;
  static constexpr bool kHasByteDot = true;
  static constexpr bool kHasByteLookup = true;
  static constexpr bool kHasWideLookup = true;
  static constexpr bool kPacks = true;

  template <class V>
  TB_INLINE static __m512i raw(V vector) {
    return as<__m512i>(vector);
  }

  TB_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  TB_INLINE static Floats bounded(Floats values, Floats lowest, Floats highest) {
    return _mm512_min_ps(_mm512_max_ps(values, lowest), highest);
  }

  TB_INLINE static Ints zip_from(int lane, Ints a, Ints b) {
    const Ints order{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return as<Ints>(_mm512_permutex2var_epi32(raw(a), raw(order + lane), raw(b)));
  }
  TB_INLINE static Ints zip_low(Ints a, Ints b) { return zip_from(0, a, b); }
  TB_INLINE static Ints zip_high(Ints a, Ints b) { return zip_from(kLanes / 2, a, b); }

  TB_INLINE static Unzipped unzip(Ints ints) {
    return {as<HalfWords>(_mm512_cvtepi32_epi16(raw(ints))),
            as<HalfWords>(_mm512_cvtepi32_epi16(raw(ints >> 16)))};
  }

  TB_INLINE static Uchars look_up(const uint8_t (&table)[16], Uchars indices) {
    return as<Uchars>(
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), raw(indices)));
  }
  TB_INLINE static Ints look_up_lanes(const uint32_t (&table)[16], Uints indices) {
    return as<Ints>(_mm512_permutexvar_epi32(raw(indices), load<__m512i>(table)));
  }
  /// The instruction reads five bits of an index, so it is given the table twice.
  TB_INLINE static Ints look_up_words(const uint16_t (&table)[16], Uints indices) {
    return as<Ints>(
        _mm512_permutexvar_epi16(raw(indices), _mm512_broadcast_i64x4(load<__m256i>(table))));
  }

  TB_INLINE static bool any_top_bit(Uchars bytes) { return _mm512_movepi8_mask(raw(bytes)) != 0; }

  /// After `order_for_zip`, `zip_bytes` makes words of each lane's first or second pair of bytes.
  TB_INLINE static Chars order_for_zip(Ints runs) {
    const __m512i order = _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100);
    return as<Chars>(_mm512_shuffle_epi8(raw(runs), order));
  }
  template <class Bytes>
  TB_INLINE static Ints zip_bytes(Bytes low, Bytes high, int pair) {
    return as<Ints>(pair == 0 ? _mm512_unpacklo_epi8(raw(low), raw(high))
                              : _mm512_unpackhi_epi8(raw(low), raw(high)));
  }

  TB_INLINE static Ints load_bytes(const uint8_t* from) {
    return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
  }
  TB_INLINE static Uints load_unsigned_bytes(const uint8_t* from) {
    return as<Uints>(_mm512_cvtepu8_epi32(load<__m128i>(from)));
  }
  TB_INLINE static Ints load_words(const uint16_t* from) {
    return as<Ints>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }
  TB_INLINE static HalfWords load_byte_words(const uint8_t* from) {
    return as<HalfWords>(_mm256_cvtepu8_epi16(load<__m128i>(from)));
  }
  TB_INLINE static Words load_signed_words(const uint8_t* from) {
    return as<Words>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
  }
  TB_INLINE static void store_bytes(uint8_t* to, Ints ints) {
    store(to, _mm512_cvtepi32_epi8(raw(ints)));
  }
  TB_INLINE static Longs load_byte_longs(const uint8_t* from) {
    return as<Longs>(_mm512_cvtepu8_epi64(_mm_cvtsi64_si128(load<int64_t>(from))));
  }
  TB_INLINE static void store_long_bytes(uint8_t* to, Longs longs) {
    store(to, _mm_cvtsi128_si64(_mm512_cvtepi64_epi8(raw(longs))));
  }

  /// The even lanes of a and then of b, or the odd ones.
  TB_INLINE static Ints every_other(Ints a, Ints b, int first) {
    const Ints order{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return as<Ints>(_mm512_permutex2var_epi32(raw(a), raw(order + first), raw(b)));
  }
  /// Two neighbouring values of four bytes, each in all the lanes of one half.
  TB_INLINE static Ints load_to_halves(const void* from) {
    constexpr __mmask16 kSecondHalf = 0xFF00;
    const auto* bytes = static_cast<const uint8_t*>(from);
    return as<Ints>(_mm512_mask_set1_epi32(raw(splat<Ints>(load<int32_t>(bytes))), kSecondHalf,
                                           load<int32_t>(bytes + sizeof(int32_t))));
  }

  // Packing saturates, and fills each 16 bytes of its result from the same of both operands.
  TB_INLINE static Shorts pack_words(Ints a, Ints b) {
    return as<Shorts>(_mm512_packs_epi32(raw(a), raw(b)));
  }
  TB_INLINE static Chars pack_bytes(Shorts a, Shorts b) {
    return as<Chars>(_mm512_packs_epi16(raw(a), raw(b)));
  }
  /// What came from the first operand of packing, and then what came from the second.
  template <class V>
  TB_INLINE static __m512i sorted(V packed) {
    return _mm512_permutexvar_epi64(raw(Longs{0, 2, 4, 6, 1, 3, 5, 7}), raw(packed));
  }
  /// The words that come from one operand of `pack_words`.
  TB_INLINE static HalfWords words_for_packing(Shorts words, int operand) {
    return as<HalfWords>(operand == 0 ? _mm512_castsi512_si256(sorted(words))
                                      : _mm512_extracti64x4_epi64(sorted(words), 1));
  }
  /// The same, each as the high word of a lane.
  TB_INLINE static Ints raise_for_packing(Shorts words, int operand) {
    return as<Ints>(operand == 0 ? _mm512_unpacklo_epi16(__m512i{}, raw(words))
                                 : _mm512_unpackhi_epi16(__m512i{}, raw(words)));
  }
  /// Writes past the caches, to an address that is a multiple of kBytes.
  template <class V>
  TB_INLINE static void stream(void* to, V vector) {
    _mm512_stream_si512(static_cast<__m512i*>(to), raw(vector));
  }
  /// Stores codes from `pack_bytes`: those of its first operand, and then those of its second.
  /// Whole bytes can be streamed.
  template <int CodeBits>
  TB_INLINE static void store_packed(uint8_t* to, Chars codes, bool streams) {
    if constexpr (CodeBits == 4) {
      const __m512i pairs = _mm512_maddubs_epi16(raw(codes), _mm512_set1_epi16(0x1001));
      store(to, _mm512_castsi512_si256(_mm512_permutexvar_epi32(
                    raw(Ints{0, 4, 8, 12, 1, 5, 9, 13}), _mm512_packus_epi16(pairs, pairs))));
    } else {
      if (streams) return stream(to, sorted(codes));
      store(to, sorted(codes));
    }
  }
  /// Ties go to even. What is no int32 gives the least one.
  TB_INLINE static Ints round_to_ints(Floats values) {
    return as<Ints>(_mm512_cvtps_epi32(values));
  }
  TB_INLINE static Shorts add_saturating(Shorts a, Shorts b) {
    return as<Shorts>(_mm512_adds_epi16(raw(a), raw(b)));
  }

  /// Each 16 bytes of `tables` serve the same 16 of the indices, as in `look_up`.
  TB_INLINE static Uchars shuffle_bytes(Uchars tables, Uchars indices) {
    return as<Uchars>(_mm512_shuffle_epi8(raw(tables), raw(indices)));
  }
  /// Each word of the indices names the two bytes of a word.
  TB_INLINE static Words shuffle_words(Words tables, Words indices) {
    return as<Words>(_mm512_shuffle_epi8(raw(tables), raw(indices)));
  }
  TB_INLINE static Words repeated(const uint16_t (&words)[8]) {
    return as<Words>(_mm512_broadcast_i32x4(load<__m128i>(words)));
  }
  /// For `shuffle_bytes`: the two bytes of the high word of each lane.
  TB_INLINE static ByteTables tables_of_high_words(const Uints (&lanes)[1]) {
    const __m512i both =
        raw(shuffle_words(as<Words>(lanes[0]), repeated({0x0602, 0x0E0A, 0x0703, 0x0F0B})));
    const __m512i lows = _mm512_set4_epi32(12, 8, 4, 0);
    return {as<Uchars>(_mm512_permutexvar_epi32(lows, both)),
            as<Uchars>(_mm512_permutexvar_epi32(raw(as<Ints>(lows) + 1), both))};
  }
  /// Bytes of which `zip_bytes` makes words in the order of memory.
  TB_INLINE static Uchars load_for_zip(const uint8_t* from) {
    return as<Uchars>(
        _mm512_permutexvar_epi64(raw(Longs{0, 4, 1, 5, 2, 6, 3, 7}), load<__m512i>(from)));
  }
  /// Each of 32 nibbles, as the top of a word.
  TB_INLINE static Words load_top_nibbles(const uint8_t* from) {
    const Ints order = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101;
    return shuffle_words(as<Words>(_mm512_broadcast_i32x4(load<__m128i>(from))), as<Words>(order)) *
           as<Words>(splat<Ints>(0x00010010));
  }
  TB_INLINE static Ints repeat_word(Ints lanes, int word) {
    const auto firsts = as<Ints>(_mm512_set4_epi32(12, 8, 4, 0));
    return as<Ints>(
        _mm512_shuffle_epi8(raw(lanes), raw((firsts + 2 * word) * 0x01010101 + 0x01000100)));
  }

  TB_INLINE static Floats widen_fp16(HalfWords halves) {
    return _mm512_cvtph_ps(as<__m256i>(halves));
  }
  TB_INLINE static HalfWords narrow_fp16(Floats values) {
    return as<HalfWords>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  /// The sum of each lane's two products of signed words.
  TB_INLINE static Ints word_products(Ints a, Ints b) {
    return as<Ints>(_mm512_madd_epi16(raw(a), raw(b)));
  }
  TB_INLINE static Ints dot_wide_words(Ints sum, Ints a, Ints b) {
    return as<Ints>(_mm512_dpwssd_epi32(raw(sum), raw(a), raw(b)));
  }
  TB_INLINE static Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
    return as<Ints>(_mm512_dpbusd_epi32(raw(sum), raw(unsigned_bytes), raw(signed_bytes)));
  }
};

}  // namespace
}  // namespace tightbit::cpu
