// From values to their blocks' scales, and between scales and the entries that store them.
#pragma once

#include <type_traits>

#include "cpu/simd/convert.h"
#include "formats/scale_search.h"

namespace tightbit::cpu {

/// Compares the two as vectors of Int.
template <class Int, class Ints>
TB_INLINE Ints larger(Ints a, Ints b) {
  using V = Vector<Int, sizeof(Ints)>;
  return as<Ints>(max_of(as<V>(a), as<V>(b)));
}

/// The largest of `count` elements, masked, is in some element of the result; or that is zero.
template <class Isa, class Int>
TB_INLINE typename Isa::Ints maxima(const Int* x, int64_t count, Int mask) {
  using V = Vector<Int, Isa::kBytes>;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  V best{};
  for (; count >= kCount; count -= kCount, x += kCount) {
    prefetch(x, kMeasureLookahead);
    best = max_of(best, load<V>(x) & mask);
  }
  if (sizeof(Int) == 2 && count == Isa::kLanes) {
    best = max_of(best, as<V>(Isa::load_words(reinterpret_cast<const uint16_t*>(x))) & mask);
  } else if (__builtin_expect(count > 0, 0)) {
    best = max_of(best, load_up_to<V>(x, count * sizeof(Int)) & mask);
  }
  return as<typename Isa::Ints>(best);
}

/// Lane i is the float whose bits, read as an Int, are the largest in `blocks[i]`, which is spent.
template <class Isa, class T, class Int>
TB_INLINE typename Isa::Floats largest_in_each(typename Isa::Ints (&blocks)[Isa::kLanes]) {
  using Ints = typename Isa::Ints;
  const Ints best =
      reduce_each<Isa>(blocks, [](Ints a, Ints b) TB_INLINE_LAMBDA { return larger<Int>(a, b); });
  if constexpr (T::kDType == DType::bfloat16) {
    const auto raised = as<Ints>(as<typename Isa::Uints>(best) << 16);
    return as<typename Isa::Floats>(larger<Int>(best, raised) & ~0xFFFF);
  } else if constexpr (T::kDType == DType::float16) {
    return Isa::widen_fp16(Isa::unzip(larger<Int>(best, best >> 16)).low);
  } else {
    return as<typename Isa::Floats>(best);
  }
}

/// For each of the kLanes blocks from element `first` on: the float whose bits, read as an Int and
/// masked, are the largest; or zero.
template <class Isa, class T, class Int>
TB_INLINE typename Isa::Floats largest(const void* x, Stretch stretch, int64_t first, Int mask) {
  using Ints = typename Isa::Ints;
  using V = Vector<Int, Isa::kBytes>;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  const Int* from = static_cast<const Int*>(x) + first;
  int64_t left = stretch.count - first;
  if (stretch.block % kCount == 0 && left >= stretch.block * Isa::kLanes) {
    // Side by side, short blocks share one loop.
    Ints blocks[Isa::kLanes];
    TB_UNROLL
    for (Ints& block : blocks) block = Ints{};
    const Int* const end = from + stretch.block;
    do {
      TB_UNROLL
      for (int i = 0; i < Isa::kLanes; ++i)
        blocks[i] = larger<Int>(blocks[i], as<Ints>(load<V>(from + i * stretch.block) & mask));
    } while ((from += kCount) != end);
    return largest_in_each<Isa, T, Int>(blocks);
  }
  Ints blocks[Isa::kLanes];
  TB_NO_UNROLL
  for (Ints& block : blocks) {
    const int64_t count = min_of(stretch.block, left);
    block = maxima<Isa>(from, count, mask);
    from += count;
    left -= count;
  }
  return largest_in_each<Isa, T, Int>(blocks);
}

/// Measures the magnitudes of blocks that are `Vectors` wide, kLanes blocks at a time. Returns the
/// number of blocks that it has measured.
template <class Isa, class T, int Vectors, class Int>
TB_INLINE int64_t measure_short(const void* values, int64_t count, Int mask, Ranges& ranges) {
  using Ints = typename Isa::Ints;
  using V = Vector<Int, Isa::kBytes>;
  constexpr int kCount = Isa::kBytes / sizeof(Int);
  constexpr int kBlock = Vectors * kCount;
  const auto* x = static_cast<const Int*>(values);
  int64_t first = 0;
  for (; (first + Isa::kLanes) * kBlock <= count; first += Isa::kLanes) {
    // Short blocks take so long to measure that memory would idle. So this prefetches some of
    // the lines that encoding does.
    for (int line = 0; line < kBlock * Isa::kLanes * int{sizeof(Int)}; line += 4 * kLineBytes)
      prefetch(x, kConversionLookahead + line);
    Ints blocks[Isa::kLanes];
    TB_UNROLL
    for (Ints& block : blocks) {
      block = as<Ints>(load<V>(x) & mask);
      if constexpr (Vectors == 2) block = larger<Int>(block, as<Ints>(load<V>(x + kCount) & mask));
      x += kBlock;
    }
    store(ranges.highest + first, max_of(load<Ints>(ranges.highest + first),
                                         as<Ints>(largest_in_each<Isa, T, Int>(blocks))));
  }
  return first;
}

/// Floats of one sign are ordered like their bits, with infinity and then NaN on top. So the signed
/// maximum is the highest value, and the unsigned one is the lowest if any is negative.
template <class Isa, class T>
void measure(const void* x, Stretch stretch, bool symmetric, Ranges& ranges) {
  using Floats = typename Isa::Floats;
  using Signed = std::conditional_t<sizeof(typename T::Storage) == 2, int16_t, int32_t>;
  using Unsigned = std::make_unsigned_t<Signed>;
  constexpr auto kAll = static_cast<Unsigned>(-1);
  const auto mask = static_cast<Signed>(symmetric ? kAll >> 1 : kAll);
  int64_t i = 0;
  if (symmetric) {
    constexpr int kCount = Isa::kBytes / sizeof(Signed);
    if (stretch.block == kCount) i = measure_short<Isa, T, 1>(x, stretch.count, mask, ranges);
    if (stretch.block == 2 * kCount) i = measure_short<Isa, T, 2>(x, stretch.count, mask, ranges);
  }
  for (; i * stretch.block < stretch.count; i += Isa::kLanes) {
    // Follows Range::include.
    const auto include = [&](Floats values) {
      const auto nan = values != values;  // NOLINT(misc-redundant-expression)
      store(ranges.lowest + i, min_of(load<Floats>(ranges.lowest + i), values));
      store(ranges.highest + i, nan ? values : max_of(load<Floats>(ranges.highest + i), values));
    };
    include(largest<Isa, T>(x, stretch, i * stretch.block, mask));
    if (!symmetric) include(largest<Isa, T>(x, stretch, i * stretch.block, kAll));
  }
}

/// Follows `choose_scaling` for E4M3 scales and the usual policy, which the compiler would
/// vectorize with every special case of the codec.
template <class Isa, class F>
TB_INLINE typename Isa::Floats choose_e4m3_scales(typename Isa::Floats lowest,
                                                  typename Isa::Floats highest, float amax_floor,
                                                  float global_scale) {
  using Floats = typename Isa::Floats;
  const auto largest = max_of(magnitudes_of<Isa>(lowest), magnitudes_of<Isa>(highest));
  const Floats amax = max_of(as<Floats>(largest), splat<Floats>(amax_floor));
  const Floats step = Isa::bounded(amax / F::kTop / global_scale,
                                   splat<Floats>(E4m3::kMinSubnormal), splat<Floats>(E4m3::kMax));
  return largest < int32_t{kFloatInfinityBits}
             ? Rounding<Isa, E4m3>(as<typename Isa::Ints>(step)).value()
             : splat<Floats>(float_of(kFloatNanBits));
}

template <class Isa, class F>
void choose_scalings(const Ranges& __restrict ranges, int count, const ScalePolicy& policy,
                     float global_scale, Scalings& __restrict out) {
  using Floats = typename Isa::Floats;
  int i = 0;
  const auto choose_rest = [&](const ScalePolicy rules) TB_INLINE_LAMBDA {
    for (; i < count; ++i) {
      const Scaling scaling =
          choose_scaling<F>({ranges.lowest[i], ranges.highest[i]}, rules, global_scale);
      out.scales[i] = scaling.scale;
      out.zero_points[i] = scaling.zero_point;
    }
  };
  // The compiler vectorizes the loop once it knows that the policy is the usual one.
  if (policy.rule != ScaleRule::ceil && policy.symmetric && policy.amax_ceiling == nullptr &&
      !policy.float16_scales) {
    for (; F::kScaleCoding == ScaleCoding::e4m3 && i + Isa::kLanes <= count; i += Isa::kLanes) {
      store(out.scales + i, choose_e4m3_scales<Isa, F>(load<Floats>(ranges.lowest + i),
                                                       load<Floats>(ranges.highest + i),
                                                       policy.amax_floor, global_scale));
      store(out.zero_points + i, typename Isa::Ints{});
    }
    choose_rest({.amax_floor = policy.amax_floor});
  } else {
    choose_rest(policy);
  }
}

/// Follows ScaleSearch::squared_error. A small float's error is the same for both signs.
template <class Isa, class F>
TB_INLINE typename Isa::Ints squared_errors(typename Isa::Floats values, float divisor,
                                            int32_t zero_point, float units) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  Floats code;
  if constexpr (F::kIsInteger) {
    code = round_to_code<Isa, F>(values / divisor, zero_point) - kRounder;
  } else {
    values = as<Floats>(magnitudes_of<Isa>(values));
    divisor = __builtin_fabsf(divisor);
    code = Rounding<Isa, typename F::Element>(magnitudes_of<Isa>(values / divisor)).value();
  }
  const Ints error = magnitudes_of<Isa>((code * divisor - values) * units);
  const Ints bounded = min_of(error, as<Ints>(splat<Floats>(ScaleSearch<F>::kErrorUnits)));
  const Ints whole = as<Ints>(as<Floats>(bounded) + kRounder) - as<int32_t>(kRounder);
  return whole * whole;
}

/// The values are widened once for all the candidates, and padded with zeros, which have no error.
template <class Isa, class F, class T>
void add_errors(const void* x, int64_t count, Trial& trial) {
  using Ints = typename Isa::Ints;
  using Uints = typename Isa::Uints;
  const auto add = [](Ints a, Ints b) { return as<Ints>(as<Uints>(a) + as<Uints>(b)); };
  typename Isa::Floats values[Trial::kMaxValues / Isa::kLanes];
  for (int64_t first = 0; first < count; first += Trial::kMaxValues) {
    const auto piece = static_cast<int>(min_of<int64_t>(Trial::kMaxValues, count - first));
    const int vectors = ceil_div(piece, Isa::kLanes);
    values[vectors - 1] = typename Isa::Floats{};
    widen<Isa, T>(static_cast<const typename T::Storage*>(x) + first, piece,
                  reinterpret_cast<float*>(values));
    for (int batch = 0; batch < trial.candidates; batch += Isa::kLanes) {
      const int candidates = min_of(Isa::kLanes, trial.candidates - batch);
      Ints sums[Isa::kLanes];
      TB_UNROLL
      for (Ints& sum : sums) sum = Ints{};
      for (int c = 0; c < candidates; ++c) {
        const auto [scale, zero_point] = trial.scalings[batch + c];
        Ints sum{};
        for (int v = 0; v < vectors; ++v) {
          sum += squared_errors<Isa, F>(values[v], scale * trial.global_scale, zero_point,
                                        trial.error_units);
        }
        sums[c] = sum;
      }
      const auto totals = as<Uints>(reduce_each<Isa>(sums, add));
      for (int c = 0; c < Isa::kLanes; ++c) trial.errors[batch + c] += totals[c];
    }
  }
}

/// Reads 2 * kLanes entries.
template <class Isa, ScaleCoding Coding>
TB_INLINE void widen_scale_vectors(const uint8_t* entries, float* out) {
  using Ints = typename Isa::Ints;
  if constexpr (Coding == ScaleCoding::e4m3) {
    using Codec = Fp8AsFp16<E4m3>;
    using HalfWords = typename Isa::HalfWords;
    const auto bits = Codec::mark_nan(Isa::load_signed_words(entries) << 7);
    const auto* words = reinterpret_cast<const uint16_t*>(&bits);
    store(out, Codec::widen<Isa>(load<HalfWords>(words)));
    store(out + Isa::kLanes, Codec::widen<Isa>(load<HalfWords>(words + Isa::kLanes)));
    return;
  }
  TB_UNROLL
  for (int i = 0; i < 2 * Isa::kLanes; i += Isa::kLanes) {
    if constexpr (Coding == ScaleCoding::e8m0) {
      // Extended as signed, the two codes that need a mantissa bit are those equal to their sign.
      const Ints codes = Isa::load_bytes(entries + i);
      const Ints mantissa = (codes == codes >> 31) & int32_t{E8m0::kLeastBits};
      store(out + i, (codes & 0xFF) << kFloatMantissaBits | mantissa);
    } else {
      visit_float(static_cast<DType>(Coding), [&]<class T>(T) TB_INLINE_LAMBDA {
        store(out + i,
              load_floats<Isa, T>(reinterpret_cast<const typename T::Storage*>(entries) + i));
      });
    }
  }
}

/// Whether the one-byte entries of some groups are all positive and normal, as nearly all are.
/// Their bits then only have to move.
template <class Isa, ScaleCoding Coding>
TB_INLINE bool are_normal_scales(const uint8_t* entries, int groups) {
  using Bytes = typename Isa::Uchars;
  constexpr bool kIsE4m3 = Coding == ScaleCoding::e4m3;
  constexpr uint8_t kLeast = kIsE4m3 ? E4m3::kMinNormalCode : 1;
  constexpr uint8_t kLargest = kIsE4m3 ? E4m3::kMaxCode : E8m0::kNanCode - 1;
  Bytes farthest{};
  for (int group = 0; group < groups; ++group, entries += kGroupChannels) {
    TB_UNROLL
    for (int i = 0; i < kGroupChannels; i += Isa::kBytes)
      farthest = max_of(farthest, load<Bytes>(entries + i) - kLeast);
  }
  return !Isa::any_top_bit(as<Bytes>(farthest > uint8_t{kLargest - kLeast}));
}

/// What `moved_scales` lack of a float's bits.
template <ScaleCoding Coding>
inline constexpr uint32_t kScaleRebias = Coding == ScaleCoding::e4m3 ? E4m3::kRebias : 0;

/// A vector of such entries, with their exponents and mantissas where a float has them.
template <class Isa, ScaleCoding Coding>
TB_INLINE typename Isa::Uints moved_scales(const uint8_t* entries) {
  constexpr int kShift = Coding == ScaleCoding::e4m3 ? E4m3::kDroppedBits : kFloatMantissaBits;
  return Isa::load_unsigned_bytes(entries) << kShift;
}

/// Reads a group's entries if they are such, and returns whether they are.
template <class Isa, ScaleCoding Coding>
TB_INLINE bool widen_normal_scales(const uint8_t* entries, float* out) {
  if (!are_normal_scales<Isa, Coding>(entries, 1)) return false;
  TB_UNROLL
  for (int i = 0; i < kGroupChannels; i += Isa::kLanes)
    store(out + i, moved_scales<Isa, Coding>(entries + i) + kScaleRebias<Coding>);
  return true;
}

/// Takes a group's worth at a time. What is left goes through buffers.
template <class Isa, ScaleCoding Coding>
void widen_scales(const void* entries, int count, float* out, const void* ahead) {
  const int size = ScaleEntries{Coding}.bytes();
  const auto widen_group = [size](const uint8_t* from, float* to) TB_INLINE_LAMBDA {
    if constexpr (Isa::kDecodesByBytes && Coding >= ScaleCoding::e4m3) {
      if (__builtin_expect(widen_normal_scales<Isa, Coding>(from, to), 1)) return;
    }
    TB_UNROLL
    for (int i = 0; i < kGroupChannels; i += 2 * Isa::kLanes)
      widen_scale_vectors<Isa, Coding>(from + i * size, to + i);
  };
  const auto* bytes = static_cast<const uint8_t*>(entries);
  int64_t i = 0;
  for (; i + kGroupChannels <= count; i += kGroupChannels) {
    for (int line = 0; line < size; ++line) prefetch(ahead, i * size + line * kLineBytes);
    widen_group(bytes + i * size, out + i);
  }
  if (i == count) return;
  alignas(float) uint8_t input[kGroupChannels * sizeof(float)] = {};
  float output[kGroupChannels];
  std::memcpy(input, bytes + i * size, (count - i) * size);
  widen_group(input, output);
  std::memcpy(out + i, output, (count - i) * sizeof(float));
}

/// The compiler vectorizes this loop, and the next.
template <class Isa>
void widen_zero_points(ZeroPointEntries kind, const void* __restrict entries, int count,
                       float* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] = static_cast<float>(kind.load(entries, i));
}

template <class Isa, ScaleCoding Coding>
void narrow_scales(const float* __restrict scales, int count, void* __restrict entries) {
  int i = 0;
  for (; Coding == ScaleCoding::e4m3 && i + Isa::kLanes <= count; i += Isa::kLanes) {
    Isa::store_bytes(static_cast<uint8_t*>(entries) + i,
                     encode_small_float<Isa, E4m3>(load<typename Isa::Floats>(scales + i)));
  }
  for (; i < count; ++i) ScaleEntries{Coding}.store(entries, i, scales[i]);
}

}  // namespace tightbit::cpu
