// Codes and narrow scales to floats, two at a time. Every code but NF4's is exact in both float16
// and bfloat16.
#pragma once

#include "cuda/ptx/arithmetic.cuh"
#include "formats/registry.h"

namespace tightbit::cuda {

/// Times this, a 16-bit pattern fills both halves of a pair.
inline constexpr uint32_t kBothHalves = 0x00010001U;

/// 2^23, whose low mantissa byte counts in ones, plus the 128 that makes an INT8 code unsigned.
inline constexpr float kInt8Origin = 0x1p23F + 128.0F;

/// What `decode_pair` subtracts from INT8 codes.
TB_DEVICE float int8_origin(int32_t zero_point) {
  return kInt8Origin + static_cast<float>(zero_point);
}

/// E4M3 without the conversion unit. Its exponent and mantissa go to the low end of the wider
/// exponent, which makes subnormals come out right, and one product repairs the bias.
template <class Half>
TB_DEVICE uint32_t spread_e4m3(uint32_t codes) {
  constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>;
  constexpr int kMantissaBits = kIsFloat16 ? 10 : 7;
  constexpr uint32_t kBias = kIsFloat16 ? 15 : 127;
  constexpr int kShift = kMantissaBits - E4m3::kMantissaBits;

  constexpr uint32_t kRepair = ((2 * kBias - E4m3::kBias) << kMantissaBits) * kBothHalves;
  constexpr uint32_t kUpperExponentOnes = (1U << (8 - kShift)) - 1;

  const uint32_t high_bytes = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = (high_bytes >> (8 - kShift)) & ((0x7FU << kShift) * kBothHalves);
  // Only the NaN code carries out of its seven bits. The carry then fills the rest of the exponent.
  const uint32_t carries =
      (magnitudes + (1U << kShift) * kBothHalves) & ((0x80U << kShift) * kBothHalves);
  const uint32_t signs = high_bytes & (0x8000U * kBothHalves);
  return ptx::multiply_pairs<Half>((carries * kUpperExponentOnes + magnitudes) | signs, kRepair);
}

/// The same way, for the FP8 formats whose only NaN is the code of -0.
template <class Element, class Half>
TB_DEVICE uint32_t spread_fnuz(uint32_t codes) {
  constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>;
  constexpr int kMantissaBits = kIsFloat16 ? 10 : 7;
  constexpr int kBias = kIsFloat16 ? 15 : 127;
  constexpr int kShift = kMantissaBits - Element::kMantissaBits;
  const uint32_t bytes = __byte_perm(codes, 0, 0x4140);
  const uint32_t magnitudes = bytes & 0x7FU * kBothHalves;
  // Any magnitude but zero carries into bit 7.
  const uint32_t nans = bytes & ~(magnitudes + 0x7FU * kBothHalves) & 0x80U * kBothHalves;
  const uint32_t signs = bytes << 8 & 0x8000U * kBothHalves;
  if constexpr (Element::kBias > kBias) {
    // E5M2's top exponent would be infinity, so the bits are halved as integers: by one off the
    // exponent, or at the bottom of the range by a shift.
    const uint32_t halves =
        __viaddmax_s16x2(magnitudes << kShift, 0xFC00U * kBothHalves, magnitudes << (kShift - 1));
    return (nans * 0xFFU + halves) | signs;
  } else {
    constexpr uint32_t kRepair = ((2U * kBias - Element::kBias) << kMantissaBits) * kBothHalves;
    return ptx::multiply_pairs<Half>(((nans >> 1) * 0x1FFU + (magnitudes << kShift)) | signs,
                                     kRepair);
  }
}

/// `codes` holds them in its low two bytes. Only INT8 uses `origin`.
template <class F, class Half>
TB_DEVICE uint32_t decode_pair(uint32_t codes, float origin) {
  const auto from_float16 = [](uint32_t pair) {
    if constexpr (std::is_same_v<Half, Float16>) return pair;
    const float2 values = ptx::widen_pair<Float16>(pair);
    return ptx::narrow_pair<Half>(values.x, values.y);
  };
  if constexpr (std::is_same_v<F, Int8>) {
    const uint32_t unsigned_codes = codes ^ 0x8080U;
    const uint32_t base = bits_of(0x1p23F);
    return ptx::narrow_pair<Half>(float_of(__byte_perm(unsigned_codes, base, 0x7650)) - origin,
                                  float_of(__byte_perm(unsigned_codes, base, 0x7651)) - origin);
  } else if constexpr (std::is_same_v<F, Fp8E5m2>) {
    return from_float16(__byte_perm(codes, 0, 0x1404));  // The high byte of a float16.
  } else if constexpr (std::is_base_of_v<Floating<E4m3>, F> && ptx::kHasFp8) {
    return from_float16(ptx::e4m3_to_float16_pair(codes));
  } else if constexpr (std::is_base_of_v<Floating<E4m3>, F>) {
    return spread_e4m3<Half>(codes);
  } else if constexpr (std::is_same_v<F, Fp8E4m3Fnuz> || std::is_same_v<F, Fp8E5m2Fnuz>) {
    return spread_fnuz<typename F::Element, Half>(codes);
  } else {
    const auto first = static_cast<uint8_t>(codes);
    const auto second = static_cast<uint8_t>(codes >> 8);
    return ptx::narrow_pair<Half>(F::decode(first), F::decode(second));
  }
}

/// How the 16-bit floats hold 4-bit codes before any arithmetic.
template <class Half>
struct Nibbles {
  static constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>;
  static constexpr int kMantissaBits = kIsFloat16 ? 10 : 7;
  static constexpr int kBias = kIsFloat16 ? 15 : 127;

  /// An E2M1 code keeps its sign, and has its magnitude at the low end of the exponent. Subnormals
  /// then come out right, and every value is kE2m1Factor times too small.
  static constexpr int kE2m1Shift = kMantissaBits - 1;
  static constexpr uint32_t kE2m1Mask = (0x8000U | 7U << kE2m1Shift) * kBothHalves;
  static constexpr float kE2m1Factor = power_of_two(kBias - 1);
  static constexpr uint32_t kE2m1Factors = ((2U * kBias - 1) << kMantissaBits) * kBothHalves;

  /// An unsigned code is the low bits of the least float whose mantissa counts in ones.
  static constexpr uint32_t kCounters =
      (uint32_t{kBias + kMantissaBits} << kMantissaBits) * kBothHalves;
};

/// The nibbles at bits 0 and 16, each added to Nibbles::kCounters.
template <class Half>
TB_DEVICE uint32_t count_nibbles(uint32_t codes) {
  return ptx::mask_and_set(codes, 0xFU * kBothHalves, Nibbles<Half>::kCounters);
}

/// The values of the nibbles at bits 0 and 16. Only INT4 uses `origin`.
template <class F, class Half>
TB_DEVICE uint32_t decode_nibbles(uint32_t codes, uint32_t origin = kNibbleOrigin) {
  static_assert(std::is_same_v<F, Int4> || std::is_base_of_v<Floating<E2m1>, F>,
                "a new kind of 4-bit code needs its case here");
  using Bits = Nibbles<Half>;
  if constexpr (F::kIsInteger) {
    return ptx::subtract_pairs<Half>(count_nibbles<Half>(codes),
                                     origin * kBothHalves + Bits::kCounters);
  } else {
    codes &= 0xFU * kBothHalves;
    return ptx::multiply_pairs<Half>((codes << Bits::kE2m1Shift | codes << 12) & Bits::kE2m1Mask,
                                     Bits::kE2m1Factors);
  }
}

/// The levels, as signed bytes, of the four low nibbles of a GGUF format whose levels are uneven.
template <class Code>
TB_DEVICE uint32_t look_up_levels(uint32_t nibbles) {
  const auto among = [&](uint64_t levels) {
    return ptx::look_up_bytes(static_cast<uint32_t>(levels), static_cast<uint32_t>(levels >> 32),
                              nibbles & 0x7777U);
  };
  return ptx::look_up_bytes(among(Code::kLowerLevels), among(Code::kUpperLevels),
                            ptx::mask_and_set(nibbles >> 1, 0x4444U, 0x3210U));
}

/// Two scales, from their bits.
template <ScaleCoding Coding>
TB_DEVICE float2 widen_scales(uint32_t first, uint32_t second) {
  if constexpr (Coding == ScaleCoding::float32) {
    return {float_of(first), float_of(second)};
  } else if constexpr (Coding == ScaleCoding::e8m0) {
    return {E8m0::decode(first), E8m0::decode(second)};
  } else if constexpr (Coding == ScaleCoding::e4m3) {
    return ptx::widen_pair<Float16>(decode_pair<Fp8E4m3, Float16>(second << 8 | first, 0));
  } else {
    using Scale = std::conditional_t<Coding == ScaleCoding::float16, Float16, BFloat16>;
    return ptx::widen_pair<Scale>(second << 16 | first);
  }
}

}  // namespace tightbit::cuda
