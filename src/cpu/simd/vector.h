// Vectors, as the compiler's own types: arithmetic, comparisons and `?:` work lane by lane.
//
// The code in this folder is built once for each instruction set. Every function in it is either
// TB_INLINE or a template over the instruction set, and calls nothing else but memcpy and memset.
#pragma once

#include <cstring>
#include <type_traits>

#include "base/bits.h"

/// Unrolls a loop with a constant count, so that the arrays which it indexes live in registers.
#define TB_UNROLL _Pragma("GCC unroll 16")
#define TB_NO_UNROLL _Pragma("GCC unroll 1")

namespace tightbit::cpu {

template <class T, int Bytes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::Type;

/// The types of a register. An instruction set derives from this in an unnamed namespace, so that
/// every kernel built on it is private to its file. It adds:
///   kRegisters
///   fma(a, b, c)                     a * b + c, fused where the processor can
///   bounded(floats, lowest, highest) clamps, and makes `lowest` of a NaN
///   zip_low(a, b), zip_high(a, b)    the lanes of one half of a and of b, in turn
///   unzip(ints)                      each lane's low and high 16 bits
///   load_bytes(p), load_words(p)     kLanes int8 or uint16, extended to Ints
///   load_byte_words(p)               kLanes uint8, extended to HalfWords
///   load_signed_words(p)             2 * kLanes int8, extended to Words
///   store_bytes(p, ints)             each lane's low byte
///   load_byte_longs(p)               kLanes / 2 uint8, extended to Longs
///   store_long_bytes(p, longs)       the low byte of each of those
///   widen_fp16(h), narrow_fp16(f)    NaN stays some NaN
///   dot_bytes                        if kHasByteDot: adds each lane's u8 x s8 products to its sum
///   dot_words                        if not: the same for its 16-bit products
///   add_byte_pairs(sum, u8, s8)      if not: adds each word's two products, whose sum must fit it
///   add_word_pairs(words)            if not: the sum of each lane's two signed words
///   add_word_products(sum, words, b) if not: adds that sum times b, which has one number twice
///   repeat_word(ints, word)          if not: each lane's low or high word, twice
///   repeat_byte(ints, byte)          if kHasPairDot: one unsigned byte of each lane, as both words
///   round_to_ints                    if kHasFastBytes or kPacks
///   any_top_bit                      if either of those, or kDecodesByBytes
///   load_unsigned_bytes              if kHasFastBytes or kDecodesByBytes
///   index_or_none                    if kDecodesByBytes
///   dot_bf16, ByteTable, abs         if kHasBf16Dot
///   order_for_zip, zip_bytes         if either of the last two, or kPacks
///   pack_words, pack_bytes           if kPacks, with the rest that *_words.h call
///   fold                             if that, and 32 bytes wide
///   every_other, load_to_halves      if that, and 64 bytes wide
///   dot_wide_words                   optionally: `dot_words` for products that need 32 bits
///   look_up(table, nibbles)          if kHasByteLookup
///   look_up_lanes, look_up_words     if kHasWideLookup: by the low nibble of each lane or word
///   load_first(p), fma_by_first      if kMultipliesByLane: four bytes in lane 0, and a * b[0] + c
///   dot_by_lane                      if kHasSignedDot
///   mmla, join_halves                if kHasMmla
template <int Bytes>
struct Register {
  static constexpr int kBytes = Bytes;
  static constexpr int kLanes = Bytes / 4;
  static constexpr bool kHasByteDot = false;
  static constexpr bool kHasSignedDot = false;
  static constexpr bool kHasMmla = false;
  static constexpr bool kHasBf16Dot = false;
  static constexpr bool kHasByteLookup = false;
  static constexpr bool kHasWideLookup = false;
  /// Whether `add_byte_pairs` is two instructions.
  static constexpr bool kHasPairDot = false;
  /// Whether floats are best built from bytes that are looked up.
  static constexpr bool kDecodesByBytes = false;
  /// Whether lanes narrow with saturation, and move fastest, within each 16 bytes.
  static constexpr bool kPacks = false;
  /// Whether a shift of each byte is one instruction.
  static constexpr bool kShiftsBytes = false;
  /// Whether a product can take an operand from one lane, which saves broadcasting it.
  static constexpr bool kMultipliesByLane = false;

  using Floats = Vector<float, Bytes>;
  using Ints = Vector<int32_t, Bytes>;
  using Uints = Vector<uint32_t, Bytes>;
  using Longs = Vector<uint64_t, Bytes>;
  using Shorts = Vector<int16_t, Bytes>;
  using Words = Vector<uint16_t, Bytes>;
  using Chars = Vector<int8_t, Bytes>;
  using Uchars = Vector<uint8_t, Bytes>;
  /// One 16-bit word for each lane.
  using HalfWords = Vector<uint16_t, Bytes / 2>;

  struct Unzipped {
    HalfWords low;
    HalfWords high;
  };
  struct ByteTables {
    Uchars low;
    Uchars high;
  };

  /// One byte of each lane.
  TB_INLINE static Ints unsigned_byte(Ints lanes, int byte) { return lanes >> (8 * byte) & 0xFF; }

  /// Marks a value, such as a running sum, that the compiler should make where it is written.
  template <class V>
  TB_INLINE static V in_order(V sum) {
    return sum;
  }
};

/// Whether bytes are multiplied so fast that few tokens are bound by the instructions around that,
/// and gain by loops of their own.
template <class Isa>
inline constexpr bool kHasFastBytes = Isa::kHasByteDot || Isa::kHasPairDot;

/// Whether NVFP4's block fills only half a vector of 16-bit words.
template <class Isa>
inline constexpr bool kHasHalfBlocks = Isa::kPacks && Isa::kBytes == 64;

/// The same bits as another type.
template <class To, class From>
TB_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
TB_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
TB_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

/// Reads no more than `bytes`, and fills up with zeros.
template <class V>
TB_INLINE V load_up_to(const void* from, int64_t bytes) {
  if (bytes >= int64_t{sizeof(V)}) return load<V>(from);
  V value{};
  std::memcpy(&value, from, bytes);
  return value;
}

template <class V>
TB_INLINE void store_up_to(void* to, V value, int64_t bytes) {
  if (bytes >= int64_t{sizeof(V)}) return store(to, value);
  const V copy = value;
  std::memcpy(to, &copy, bytes);
}

/// Subtracting zero changes no value, not even -0, so the compiler leaves it out.
template <class V, class T>
TB_INLINE V splat(T value) {
  return value - V{};
}

template <class Isa>
TB_INLINE typename Isa::Floats to_floats(typename Isa::Ints ints) {
  return __builtin_convertvector(ints, typename Isa::Floats);
}

template <class Isa>
TB_INLINE typename Isa::Floats signed_byte(typename Isa::Ints lanes, int byte) {
  return to_floats<Isa>(as<typename Isa::Ints>(as<typename Isa::Uints>(lanes) << (24 - 8 * byte)) >>
                        24);
}

/// All the lanes, combined: first by halves, as vectors.
template <class V, class Combine>
TB_INLINE auto reduce_lanes(V lanes, const Combine& combine) {
  using Lane = std::remove_cvref_t<decltype(lanes[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(Lane)) {
    return combine(Lane{lanes[0]}, Lane{lanes[1]});
  } else {
    struct Halves {
      Vector<Lane, sizeof(V) / 2> low, high;
    };
    const auto halves = as<Halves>(lanes);
    return reduce_lanes(combine(halves.low, halves.high), combine);
  }
}

/// The result's lane i is all the lanes of `vectors[i]`, combined. `vectors` is spent.
template <class Isa, int Half = Isa::kLanes / 2, class Combine>
TB_INLINE typename Isa::Ints reduce_each(typename Isa::Ints (&vectors)[Isa::kLanes],
                                         const Combine& combine) {
  TB_UNROLL
  for (int i = 0; i < Half; ++i) {
    const auto a = vectors[i];
    const auto b = vectors[i + Half];
    if constexpr (Isa::kPacks && Isa::kBytes == 32) {
      constexpr bool kIsFirst = 2 * Half == Isa::kLanes;
      vectors[i] = combine(Isa::fold(a, b, kIsFirst, 0), Isa::fold(a, b, kIsFirst, 1));
    } else {
      vectors[i] = combine(Isa::zip_low(a, b), Isa::zip_high(a, b));
    }
  }
  if constexpr (Half > 1) return reduce_each<Isa, Half / 2>(vectors, combine);
  return vectors[0];
}

/// `bytes` past `base` may lie outside any object: a prefetch never faults.
template <int Locality = 3>
TB_INLINE void prefetch(const void* base, int64_t bytes) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + bytes;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

/// The same, but only as far as the second-level cache.
TB_INLINE void prefetch_far(const void* base, int64_t bytes) { prefetch<2>(base, bytes); }

/// A prefetch that is kept in its place among unrolled code. Left alone, GCC gathers prefetches
/// into bursts, between which memory idles.
TB_INLINE void prefetch_here(const void* base, int64_t bytes) {
  prefetch(base, bytes);
  asm volatile("");
}

/// Makes the compiler read memory again, where it would keep values by spilling them.
TB_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

}  // namespace tightbit::cpu
