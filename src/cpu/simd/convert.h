// Measuring, encoding and dequantizing a stretch of one row.
#pragma once

#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

/// How far ahead of its reads a conversion prefetches. It covers the next row of most matrices, so
/// that memory is busy while a row that was just measured is being encoded.
inline constexpr int kConversionLookahead = 8192;

/// Stores `convert(from + i)`, which gives kLanes results, at `to + i`. A partial vector at the end
/// goes through buffers.
template <class Isa, class From, class To, class Convert>
TB_INLINE void map_vectors(const From* from, int64_t count, To* to, const Convert& convert) {
  int64_t i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) {
    prefetch(from + i, kConversionLookahead);
    convert(from + i, to + i);
  }
  if (i == count) return;
  From input[Isa::kLanes] = {};
  To output[Isa::kLanes];
  std::memcpy(input, from + i, (count - i) * sizeof(From));
  convert(input, output);
  std::memcpy(to + i, output, (count - i) * sizeof(To));
}

template <class Isa, class T>
void widen(const void* x, int count, float* out) {
  using Storage = typename T::Storage;
  map_vectors<Isa>(static_cast<const Storage*>(x), count, out,
                   [](const Storage* from, float* to) { store(to, load_floats<Isa, T>(from)); });
}

/// The float whose bits, read as an Int and masked, are the largest; or zero.
template <class Isa, class T, class Int>
TB_INLINE float largest(const typename T::Storage* x, int64_t count, Int mask) {
  using V = Vector<Int, Isa::kBytes>;
  using Ints = typename Isa::Ints;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  V best{};
  int64_t i = 0;
  for (; i + kCount <= count; i += kCount) best = max_of(best, load<V>(x + i) & mask);
  if (i < count) best = max_of(best, load_up_to<V>(x + i, (count - i) * sizeof(Int)) & mask);
  TB_UNROLL
  for (int lanes = Isa::kLanes; lanes > 1; lanes /= 2) {
    const Ints bits = as<Ints>(best);
    best = max_of(as<V>(Isa::zip_low(bits, bits)), as<V>(Isa::zip_high(bits, bits)));
  }
  return T::widen(as<typename T::Storage>(max_of<Int>(best[0], best[1])));
}

/// Floats of one sign are ordered like their bits, with infinity and then NaN on top. So the signed
/// maximum is the highest value, and the unsigned one is the lowest if any is negative.
template <class Isa, class T>
void measure(const void* x, Stretch stretch, bool symmetric, Range* ranges) {
  using Signed = std::conditional_t<sizeof(typename T::Storage) == 2, int16_t, int32_t>;
  using Unsigned = std::make_unsigned_t<Signed>;
  constexpr auto kAll = static_cast<Unsigned>(-1);
  for (int64_t first = 0; first < stretch.count; first += stretch.block, ++ranges) {
    const auto* block = static_cast<const typename T::Storage*>(x) + first;
    const int64_t count = min_of(stretch.block, stretch.count - first);
    const auto mask = static_cast<Signed>(symmetric ? kAll >> 1 : kAll);
    ranges->include(largest<Isa, T>(block, count, mask));
    if (!symmetric) ranges->include(largest<Isa, T>(block, count, kAll));
  }
}

template <class Isa, class F, class T>
TB_INLINE void encode_integers(const typename T::Storage* x, int64_t count, Scaling scaling,
                               uint8_t* codes) {
  using Floats = typename Isa::Floats;
  // Adding kRounder leaves the nearest integer in the low bits, for magnitudes below 2^22.
  constexpr float kRounder = 0x1.8p23F;
  constexpr int32_t kFarZeroPoint = 1 << 21;
  const int32_t zero_point = scaling.zero_point;
  if (zero_point < -kFarZeroPoint || zero_point > kFarZeroPoint) {
    for (int64_t i = 0; i < count; ++i) {
      codes[i] = F::encode(T::widen(x[i]) / scaling.scale, zero_point);
    }
    return;
  }
  const auto lowest = splat<Floats>(static_cast<float>(F::kMinCode - zero_point));
  const auto highest = splat<Floats>(static_cast<float>(F::kMaxCode - zero_point));
  map_vectors<Isa>(x, count, codes, [&](const typename T::Storage* from, uint8_t* to) {
    const Floats quotient = load_floats<Isa, T>(from) / scaling.scale;
    // NOLINTNEXTLINE(misc-redundant-expression)
    const Floats number = quotient == quotient ? quotient : Floats{};
    const Floats rounded = clamped(number, lowest, highest) + kRounder;
    Isa::store_bytes(to, as<typename Isa::Ints>(rounded) + zero_point);
  });
}

template <class Isa, class F, class T>
void encode(const void* x, Stretch stretch, const Scaling* scalings, uint8_t* codes) {
  using Storage = typename T::Storage;
  for (int64_t first = 0; first < stretch.count; first += stretch.block, ++scalings) {
    const Storage* block = static_cast<const Storage*>(x) + first;
    const int64_t count = min_of(stretch.block, stretch.count - first);
    if constexpr (F::kIsInteger) {
      encode_integers<Isa, F, T>(block, count, *scalings, codes + first);
    } else {
      const float scale = scalings->scale;
      map_vectors<Isa>(block, count, codes + first, [scale](const Storage* from, uint8_t* to) {
        const auto quotient = load_floats<Isa, T>(from) / scale;
        Isa::store_bytes(to, encode_small_float<Isa, typename F::Element>(quotient));
      });
    }
  }
}

/// Follows `scaled_value`.
template <class Isa, class F, class T>
void dequantize(const uint8_t* codes, Stretch stretch, const Scaling* scalings, float global_scale,
                void* out) {
  using Floats = typename Isa::Floats;
  using Storage = typename T::Storage;
  const float infinity = float_of(kFloatInfinityBits);
  for (int64_t first = 0; first < stretch.count; first += stretch.block, ++scalings) {
    const float scale = scalings->scale;
    const auto zero_point = static_cast<float>(scalings->zero_point);
    const auto block_limit =
        splat<Floats>(is_finite(scale) && is_finite(global_scale) ? T::kMax : infinity);
    const auto convert = [&](const uint8_t* from, Storage* to) {
      Floats code = load_codes<Isa, F>(from);
      Floats limit = block_limit;
      if constexpr (F::kIsInteger) {
        code -= zero_point;
      } else if constexpr (F::Element::kSpecials == Specials::ieee) {
        limit = code * code == infinity ? splat<Floats>(infinity) : limit;
      }
      store(to, narrow<Isa, T>(clamped(code * scale * global_scale, -limit, limit)));
    };
    map_vectors<Isa>(codes + first, min_of(stretch.block, stretch.count - first),
                     static_cast<Storage*>(out) + first, convert);
  }
}

/// Wraps as int32 does. The compiler vectorizes this loop.
template <class Isa>
int32_t sum_codes(const int8_t* codes, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<uint32_t>(int32_t{codes[i]});
  return static_cast<int32_t>(sum);
}

}  // namespace tightbit::cpu
