// Encoding and dequantizing a stretch of one row.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

/// How far ahead of its reads a conversion prefetches. It covers the next row of most matrices, so
/// that memory is busy while a row that was just measured is being encoded.
inline constexpr int kConversionLookahead = 8192;

/// Calls `convert(from, to)` for each kLanes of `count` values. An element of `from` holds
/// FromValues of them, and one of `to` ToValues. A partial vector at the end goes through buffers.
template <class Isa, int FromValues = 1, int ToValues = 1, class From, class To, class Convert>
TB_INLINE void map_vectors(const From* from, int64_t count, To* to, const Convert& convert) {
  for (; count >= Isa::kLanes; count -= Isa::kLanes) {
    prefetch(from, kConversionLookahead);
    convert(from, to);
    from += Isa::kLanes / FromValues;
    to += Isa::kLanes / ToValues;
  }
  if (__builtin_expect(count <= 0, 1)) return;
  From input[Isa::kLanes] = {};
  To output[Isa::kLanes];
  std::memcpy(input, from, count / FromValues * sizeof(From));
  convert(input, output);
  std::memcpy(to, output, count / ToValues * sizeof(To));
}

template <class Isa, class T>
void widen(const void* x, int count, float* out) {
  using Storage = typename T::Storage;
  map_vectors<Isa>(static_cast<const Storage*>(x), count, out,
                   [](const Storage* from, float* to) { store(to, load_floats<Isa, T>(from)); });
}

/// Adding this leaves the nearest integer in the low bits, for magnitudes below 2^22.
inline constexpr float kRounder = 0x1.8p23F;

/// kRounder plus the integer code, less its zero point, that is nearest to each number.
template <class Isa, class F>
TB_INLINE typename Isa::Floats round_to_code(typename Isa::Floats numbers, int32_t zero_point) {
  using Floats = typename Isa::Floats;
  return clamped(numbers, splat<Floats>(static_cast<float>(F::kMinCode - zero_point)),
                 splat<Floats>(static_cast<float>(F::kMaxCode - zero_point))) +
         kRounder;
}

template <class Isa, class F, class T>
TB_INLINE void encode_block(const typename T::Storage* x, int64_t count, Scaling scaling,
                            uint8_t* codes) {
  using Floats = typename Isa::Floats;
  if constexpr (std::is_same_v<F, Int8>) {
    constexpr int32_t kFarZeroPoint = 1 << 21;
    if (scaling.zero_point < -kFarZeroPoint || scaling.zero_point > kFarZeroPoint) {
      for (int64_t i = 0; i < count; ++i) {
        codes[i] = F::encode(T::widen(x[i]) / scaling.scale, scaling.zero_point);
      }
      return;
    }
  }
  map_vectors<Isa, 1, kCodesInByte<F>>(
      x, count, codes, [scaling](const typename T::Storage* from, uint8_t* to) {
        const Floats quotient = load_floats<Isa, T>(from) / scaling.scale;
        if constexpr (F::kIsInteger) {
          constexpr int kOrigin = F::kCodeBits == 4 ? kNibbleOrigin : 0;
          // NOLINTNEXTLINE(misc-redundant-expression)
          const Floats number = quotient == quotient ? quotient : Floats{};
          const auto rounded =
              as<typename Isa::Ints>(round_to_code<Isa, F>(number, scaling.zero_point));
          store_codes<Isa, F>(to, rounded + (scaling.zero_point + kOrigin));
        } else {
          store_codes<Isa, F>(to, encode_small_float<Isa, typename F::Element>(quotient));
        }
      });
}

template <class Isa, class F, class T>
void encode(const void* x, Stretch stretch, const Scalings& scalings, uint8_t* codes) {
  for (int64_t first = 0, i = 0; first < stretch.count; first += stretch.block, ++i) {
    encode_block<Isa, F, T>(static_cast<const typename T::Storage*>(x) + first,
                            min_of(stretch.block, stretch.count - first),
                            {scalings.scales[i], scalings.zero_points[i]},
                            codes + first / kCodesInByte<F>);
  }
}

/// Follows `scaled_value`.
template <class Isa, class F, class T>
void dequantize(const uint8_t* codes, Stretch stretch, const Scalings& scalings, float global_scale,
                void* out) {
  using Floats = typename Isa::Floats;
  using Storage = typename T::Storage;
  const float infinity = float_of(kFloatInfinityBits);
  for (int64_t first = 0, i = 0; first < stretch.count; first += stretch.block, ++i) {
    const float scale = scalings.scales[i];
    const auto zero_point = static_cast<float>(scalings.zero_points[i]);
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
    map_vectors<Isa, kCodesInByte<F>>(codes + first / kCodesInByte<F>,
                                      min_of(stretch.block, stretch.count - first),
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
