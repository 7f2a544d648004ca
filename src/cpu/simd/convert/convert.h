// Encoding and dequantizing a row segment of one row.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"
#include "cpu/simd/convert/dequantize_words.h"
#include "cpu/simd/convert/encode_long_blocks.h"

namespace tightbit::cpu {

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

/// kRounder plus the integer code, less its zero point, that is nearest to each number.
template <class Isa, class F>
TB_INLINE typename Isa::Floats round_to_code(typename Isa::Floats numbers, int32_t zero_point) {
  using Floats = typename Isa::Floats;
  return clamped(numbers, splat<Floats>(static_cast<float>(F::kMinCode - zero_point)),
                 splat<Floats>(static_cast<float>(F::kMaxCode - zero_point))) +
         kRounder;
}

/// Each code is the low byte of its lane.
template <class Isa, class F>
TB_INLINE typename Isa::Ints encode_vector(typename Isa::Floats values, Scaling scaling) {
  const auto quotients = values / scaling.scale;
  if constexpr (F::kIsInteger) {
    constexpr int kOrigin = F::kCodeBits == 4 ? kNibbleOrigin : 0;
    const auto rounded = round_to_code<Isa, F>(numbers_of(quotients), scaling.zero_point);
    return as<typename Isa::Ints>(rounded) + (scaling.zero_point + kOrigin);
  } else if constexpr (kIsNf4<F>) {
    return Nf4Codec<Isa>::encode(numbers_of(quotients));
  } else if constexpr (F::kCodeBits == 4) {
    return encode_e2m1<Isa>(quotients);
  } else {
    return encode_small_float<Isa, typename F::Element>(quotients);
  }
}

/// Calls `convert(first value, scaling)` for each 2 * kLanes values of a row segment's whole
/// blocks, if those are a multiple of that many. Returns the number of blocks that it has
/// converted.
template <class Isa, class Convert>
TB_INLINE int64_t convert_pairs(RowSegment segment, const Scalings& scalings,
                                const Convert& convert) {
  constexpr int kValues = 2 * Isa::kLanes;
  const int64_t block = min_of(segment.block, segment.count);
  if (block % kValues != 0) return 0;
  const int64_t blocks = segment.count / block;
  for (int64_t i = 0, first = 0; i < blocks; ++i) {
    const Scaling scaling{scalings.scales[i], scalings.zero_points[i]};
    const int64_t end = first + block;
    do {
      convert(first, scaling);
      first += kValues;
    } while (first != end);
  }
  return blocks;
}

/// Whether INT8 has zero points that are too large for `round_to_code`.
template <class F>
TB_INLINE bool has_far_zero_points(const int32_t* zero_points, int64_t count) {
  constexpr int32_t kFar = 1 << 21;
  bool far = false;
  if constexpr (std::is_same_v<F, Int8>) {
    for (int64_t i = 0; i < count; ++i) far |= zero_points[i] < -kFar || zero_points[i] > kFar;
  }
  return far;
}

template <class Isa, class F, class T>
TB_INLINE void encode_block(const typename T::Storage* x, int64_t count, Scaling scaling,
                            uint8_t* codes) {
  if constexpr (std::is_same_v<F, Int8>) {
    if (has_far_zero_points<F>(&scaling.zero_point, 1)) {
      for (int64_t i = 0; i < count; ++i) {
        codes[i] = F::encode(T::widen(x[i]) / scaling.scale, scaling.zero_point);
      }
      return;
    }
  }
  map_vectors<Isa, 1, kCodesInByte<F>>(
      x, count, codes, [scaling](const typename T::Storage* from, uint8_t* to) {
        store_codes<Isa, F>(to, encode_vector<Isa, F>(load_floats<Isa, T>(from), scaling));
      });
}

template <class Isa, class F, class T>
void encode(const void* values, RowSegment segment, const Scalings& scalings, uint8_t* codes) {
  const auto* x = static_cast<const typename T::Storage*>(values);
  int64_t i = 0;
  if constexpr (sizeof(*x) == 2) {
    if constexpr (Isa::kPacks && !kIsNf4<F>) {
      if constexpr (kGainsByCells<Isa, F, T>)
        i = encode_long_blocks<Isa, F>(x, segment, scalings, codes);
      if (i == 0) i = encode_words<Isa, F, T>(x, segment, scalings, codes);
    }
    if (i == 0 &&
        !has_far_zero_points<F>(scalings.zero_points, ceil_div(segment.count, segment.block))) {
      i = convert_pairs<Isa>(segment, scalings,
                             [&](uint64_t first, Scaling scaling) TB_INLINE_LAMBDA {
                               prefetch(x + first, segment.lookahead);
                               const auto [even, odd] = load_pairs<Isa, T>(x + first);
                               store_code_pairs<Isa, F>(codes + first / kCodesInByte<F>,
                                                        encode_vector<Isa, F>(even, scaling),
                                                        encode_vector<Isa, F>(odd, scaling));
                             });
    }
  }
  for (int64_t first = i * segment.block; first < segment.count; first += segment.block, ++i) {
    encode_block<Isa, F, T>(x + first, min_of(segment.block, segment.count - first),
                            {scalings.scales[i], scalings.zero_points[i]},
                            codes + first / kCodesInByte<F>);
  }
}

/// Whether the scales are finite, and no finite code's value is beyond T's largest.
template <class F, class T>
TB_INLINE bool cannot_overflow(RowSegment segment, const Scalings& scalings, float global_scale) {
  const int64_t blocks = ceil_div(segment.count, segment.block);
  uint32_t largest = 0;
  for (int64_t i = 0; i < blocks; ++i) {
    float farthest = F::kQMax;
    if constexpr (F::kIsInteger)
      farthest = __builtin_fabsf(static_cast<float>(scalings.zero_points[i])) - F::kMinCode;
    largest = max_of(largest, bits_of(farthest * scalings.scales[i]) & ~kFloatSignBit);
  }
  return __builtin_fabsf(float_of(largest) * global_scale) <= T::kMax;
}

/// Follows `scaled_value`, whose saturation mostly changes nothing.
template <class Isa, class F, class T>
void dequantize(const uint8_t* codes, RowSegment segment, const Scalings& scalings,
                float global_scale, void* values) {
  using Floats = typename Isa::Floats;
  using Storage = typename T::Storage;
  auto* out = static_cast<Storage*>(values);
  const auto value = [global_scale](Floats code, Scaling scaling) TB_INLINE_LAMBDA {
    if constexpr (F::kIsInteger) code -= static_cast<float>(scaling.zero_point);
    return code * scaling.scale * global_scale;
  };
  const auto write_blocks = [&](int64_t i, const auto& finish) TB_INLINE_LAMBDA {
    for (int64_t first = i * segment.block; first < segment.count; first += segment.block, ++i) {
      const Scaling scaling{scalings.scales[i], scalings.zero_points[i]};
      map_vectors<Isa, kCodesInByte<F>>(codes + first / kCodesInByte<F>,
                                        min_of(segment.block, segment.count - first), out + first,
                                        [&](const uint8_t* from, Storage* to) {
                                          store(to, finish(load_codes<Isa, F>(from), scaling));
                                        });
    }
  };
  if (!cannot_overflow<F, T>(segment, scalings, global_scale)) {
    const auto infinity = splat<Floats>(float_of(kFloatInfinityBits));
    return write_blocks(0, [&](Floats code, Scaling scaling) TB_INLINE_LAMBDA {
      Floats limit =
          is_finite(scaling.scale) && is_finite(global_scale) ? splat<Floats>(T::kMax) : infinity;
      if constexpr (!F::kIsInteger && !kIsNf4<F>) {
        if constexpr (F::Element::kSpecials == Specials::ieee)
          limit = code * code == infinity ? infinity : limit;
      }
      return narrow<Isa, T>(clamped(value(code, scaling), -limit, limit));
    });
  }
  int64_t paired = 0;
  if constexpr (Isa::kPacks && T::kDType == DType::bfloat16 && !kIsNf4<F>) {
    paired = dequantize_words<Isa, F>(codes, segment, scalings, global_scale, out);
  }
  if constexpr (sizeof(Storage) == 2) {
    if (paired == 0)
      paired = convert_pairs<Isa>(
          segment, scalings, [&](uint64_t first, Scaling scaling) TB_INLINE_LAMBDA {
            const uint8_t* from = codes + first / kCodesInByte<F>;
            prefetch(from, kDequantizeLookahead);
            prefetch(out + first, kDequantizeLookahead);
            const auto [even, odd] = load_code_pairs<Isa, F>(from);
            store_pairs<Isa, T>(out + first, value(even, scaling), value(odd, scaling));
          });
  }
  write_blocks(paired, [&](Floats code, Scaling scaling) TB_INLINE_LAMBDA {
    return narrow_numbers<Isa, T>(value(code, scaling));
  });
}

/// Wraps as int32 does. The compiler vectorizes this loop.
template <class Isa>
int32_t sum_codes(const int8_t* codes, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<uint32_t>(int32_t{codes[i]});
  return static_cast<int32_t>(sum);
}

}  // namespace tightbit::cpu
