// What both AVX-512 levels have: F, BW, VL, DQ and VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vector.h"

namespace tightbit::cpu {

struct Avx512Base : Register<64> {
  static constexpr int kRegisters = 32;
  static constexpr bool kHasByteDot = true;
  static constexpr bool kHasByteLookup = true;
  static constexpr bool kHasWideLookup = true;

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

  TB_INLINE static Ints load_bytes(const uint8_t* from) {
    return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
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

  TB_INLINE static Floats widen_fp16(HalfWords halves) {
    return _mm512_cvtph_ps(as<__m256i>(halves));
  }
  TB_INLINE static HalfWords narrow_fp16(Floats values) {
    return as<HalfWords>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  TB_INLINE static Ints dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
    return as<Ints>(_mm512_dpbusd_epi32(raw(sum), raw(unsigned_bytes), raw(signed_bytes)));
  }
};

}  // namespace tightbit::cpu
