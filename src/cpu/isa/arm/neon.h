// Armv8.0's Advanced SIMD, which every aarch64 processor has.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/vector.h"

namespace tightbit::cpu {
namespace {

struct Neon : Register<16> {
  static constexpr int kRegisters = 32;
  static constexpr bool kHasByteLookup = true;
  static constexpr bool kHasPairDot = true;
  static constexpr bool kDecodesByBytes = true;
  static constexpr bool kPacks = true;
  static constexpr bool kShiftsBytes = true;
  static constexpr bool kMultipliesByLane = true;

  TB_INLINE static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  TB_INLINE static Floats fma_by_first(Floats a, Floats b, Floats c) {
    return vfmaq_laneq_f32(c, a, b, 0);
  }
  /// A signalling NaN would give `highest`, but arithmetic makes none.
  TB_INLINE static Floats bounded(Floats values, Floats lowest, Floats highest) {
    return vminnmq_f32(vmaxnmq_f32(values, lowest), highest);
  }

  /// A load to all lanes, or to one of them, also takes a slot in a vector pipeline. This one does
  /// not, and GCC 12 has no intrinsic that gives it.
  TB_INLINE static Ints load_first(const uint8_t* from) {
#ifdef __clang__
    return splat<Ints>(load<int32_t>(from));
#else
    using Step [[gnu::may_alias]] = int32_t;
    Ints lanes;
    asm("ldr %s0, %1" : "=w"(lanes) : "m"(*reinterpret_cast<const Step*>(from)));
    return lanes;
#endif
  }

  TB_INLINE static Ints zip_low(Ints a, Ints b) { return vzip1q_s32(a, b); }
  TB_INLINE static Ints zip_high(Ints a, Ints b) { return vzip2q_s32(a, b); }
  TB_INLINE static Unzipped unzip(Ints ints) {
    return {vmovn_u32(as<Uints>(ints)), vshrn_n_u32(as<Uints>(ints), 16)};
  }

  /// An index above 15 gives zero.
  TB_INLINE static Uchars shuffle_bytes(Uchars table, Uchars indices) {
    return vqtbl1q_u8(table, indices);
  }
  TB_INLINE static Uchars look_up(const uint8_t (&table)[16], Uchars indices) {
    return shuffle_bytes(load<Uchars>(table), indices);
  }
  TB_INLINE static Uchars index_or_none(Uchars bytes) { return bytes; }
  /// Each word of the indices names the two bytes of a word, by their low nibbles. A byte with its
  /// top bit set gives zero.
  TB_INLINE static Words shuffle_words(Words table, Words indices) {
    return as<Words>(shuffle_bytes(as<Uchars>(table), as<Uchars>(indices) & 0x8F));
  }
  TB_INLINE static Words repeated(const uint16_t (&words)[8]) { return load<Words>(words); }
  /// For `shuffle_bytes`: the two bytes of the high word of each lane.
  TB_INLINE static ByteTables tables_of_high_words(const Uints (&lanes)[4]) {
    const auto first = as<Uchars>(vuzp2q_u16(as<Words>(lanes[0]), as<Words>(lanes[1])));
    const auto second = as<Uchars>(vuzp2q_u16(as<Words>(lanes[2]), as<Words>(lanes[3])));
    return {vuzp1q_u8(first, second), vuzp2q_u8(first, second)};
  }

  TB_INLINE static bool any_top_bit(Uchars bytes) {
    return (as<Longs>(vpmaxq_u8(bytes, bytes))[0] & 0x8080808080808080U) != 0;
  }

  /// After `order_for_zip`, `zip_bytes` makes words of each lane's first or second pair of bytes.
  TB_INLINE static Uchars order_for_zip(Ints runs) {
    return shuffle_bytes(as<Uchars>(runs),
                         Uchars{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15});
  }
  TB_INLINE static Ints zip_bytes(Uchars low, Uchars high, int pair) {
    return as<Ints>(pair == 0 ? vzip1q_u8(low, high) : vzip2q_u8(low, high));
  }
  TB_INLINE static Uchars load_for_zip(const uint8_t* from) { return load<Uchars>(from); }

  TB_INLINE static Ints load_bytes(const uint8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(four_bytes(from)))));
  }
  TB_INLINE static Uints load_unsigned_bytes(const uint8_t* from) {
    return vmovl_u16(load_byte_words(from));
  }
  TB_INLINE static Ints load_words(const uint16_t* from) {
    return as<Ints>(vmovl_u16(load<HalfWords>(from)));
  }
  TB_INLINE static HalfWords load_byte_words(const uint8_t* from) {
    return vget_low_u16(vmovl_u8(four_bytes(from)));
  }
  TB_INLINE static Words load_signed_words(const uint8_t* from) {
    return as<Words>(vmovl_s8(load<int8x8_t>(from)));
  }
  TB_INLINE static Longs load_byte_longs(const uint8_t* from) {
    return as<Longs>(splat<Words>(load<uint16_t>(from))) >> Longs{0, 8} & 0xFF;
  }
  /// Each of 8 nibbles, as the top of a word.
  TB_INLINE static Words load_top_nibbles(const uint8_t* from) {
    const Uchars order{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    return as<Words>(shuffle_bytes(as<Uchars>(splat<Ints>(load<int32_t>(from))), order))
           << Words{4, 0, 4, 0, 4, 0, 4, 0};
  }
  TB_INLINE static void store_bytes(uint8_t* to, Ints ints) {
    store(to, as<Ints>(shuffle_bytes(as<Uchars>(ints), Uchars{0, 4, 8, 12}))[0]);
  }
  TB_INLINE static void store_long_bytes(uint8_t* to, Longs longs) {
    store(to, as<Words>(shuffle_bytes(as<Uchars>(longs), Uchars{0, 8}))[0]);
  }

  // Packing saturates.
  TB_INLINE static Shorts pack_words(Ints a, Ints b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
  TB_INLINE static Chars pack_bytes(Shorts a, Shorts b) {
    return vqmovn_high_s16(vqmovn_s16(a), b);
  }
  /// The words that come from one operand of `pack_words`.
  TB_INLINE static HalfWords words_for_packing(Shorts words, int operand) {
    return as<HalfWords>(operand == 0 ? vget_low_s16(words) : vget_high_s16(words));
  }
  /// The same, each as the high word of a lane.
  TB_INLINE static Ints raise_for_packing(Shorts words, int operand) {
    return as<Ints>(operand == 0 ? vzip1q_s16(Shorts{}, words) : vzip2q_s16(Shorts{}, words));
  }
  /// Arm's cores notice a run of whole lines, and write it past the caches by themselves.
  template <class V>
  TB_INLINE static void stream(void* to, V vector) {
    store(to, vector);
  }
  /// Stores codes from `pack_bytes`.
  template <int CodeBits>
  TB_INLINE static void store_packed(uint8_t* to, Chars codes, bool /*streams*/) {
    if constexpr (CodeBits == 4) {
      store(to, vmovn_u16(vsraq_n_u16(as<Words>(codes), as<Words>(codes), 4)));
    } else {
      store(to, codes);
    }
  }
  /// Ties go to even. What is no int32 gives the least one, where the conversion alone would
  /// saturate, and make zero of a NaN.
  TB_INLINE static Ints round_to_ints(Floats values) {
    return vbslq_s32(vcltq_f32(values, splat<Floats>(0x1p31F)), vcvtnq_s32_f32(values),
                     splat<Ints>(INT32_MIN));
  }
  TB_INLINE static Shorts add_saturating(Shorts a, Shorts b) { return vqaddq_s16(a, b); }

  TB_INLINE static Floats widen_fp16(HalfWords halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(halves));
  }
  TB_INLINE static HalfWords narrow_fp16(Floats values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values));
  }

  /// The sum of each lane's two products of signed words.
  TB_INLINE static Ints word_products(Ints a, Ints b) {
    const auto x = as<Shorts>(a);
    const auto y = as<Shorts>(b);
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  }
  /// The words hold bytes, so each product fits a word.
  TB_INLINE static Ints dot_words(Ints sum, Ints a, Ints b) {
    return vpadalq_s16(sum, as<Shorts>(as<Words>(a) * as<Words>(b)));
  }
  TB_INLINE static Ints dot_wide_words(Ints sum, Ints a, Ints b) {
    return sum + word_products(a, b);
  }
  TB_INLINE static Ints add_word_products(Ints sum, Words a, Ints b) {
    return sum + add_word_pairs(a) * (b >> 16);
  }
  TB_INLINE static Ints repeat_word(Ints lanes, int word) {
    const auto words = as<Words>(lanes);
    return as<Ints>(word == 0 ? vtrn1q_u16(words, words) : vtrn2q_u16(words, words));
  }
  TB_INLINE static Ints repeat_byte(Ints lanes, int byte) {
    return repeat_word(unsigned_byte(lanes, byte), 0);
  }
  /// Each operand is sorted once for all of its products, which then take two instructions.
  TB_INLINE static Words add_byte_pairs(Words sum, Ints unsigned_bytes, Ints signed_bytes) {
    const Chars a = even_then_odd(unsigned_bytes);
    const Chars b = even_then_odd(signed_bytes);
    return as<Words>(
        vmlal_high_s8(vmlal_s8(as<Shorts>(sum), vget_low_s8(a), vget_low_s8(b)), a, b));
  }
  TB_INLINE static Ints add_word_pairs(Words words) { return vpaddlq_s16(as<Shorts>(words)); }

  template <class V>
  TB_INLINE static V in_order(V sum) {
    asm("" : "+w"(sum));
    return sum;
  }

 private:
  TB_INLINE static uint8x8_t four_bytes(const uint8_t* from) {
    return vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(from)));
  }
  TB_INLINE static Chars even_then_odd(Ints bytes) {
    return as<Chars>(shuffle_bytes(as<Uchars>(bytes),
                                   Uchars{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15}));
  }
};

}  // namespace
}  // namespace tightbit::cpu
