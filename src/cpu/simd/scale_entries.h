// Between scales or zero points and the entries that store them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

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
