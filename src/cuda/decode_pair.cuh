// Two neighbouring 8-bit codes to a pair of 16-bit floats. Every code of every 8-bit format is
// exact in both float16 and bfloat16.
#pragma once

#include "cuda/ptx/arithmetic.cuh"
#include "formats/registry.h"

namespace tightbit::cuda {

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
  constexpr uint32_t kBoth = 0x00010001U;
  constexpr uint32_t kRepair = ((2 * kBias - E4m3::kBias) << kMantissaBits) * kBoth;
  constexpr uint32_t kUpperExponentOnes = (1U << (8 - kShift)) - 1;

  const uint32_t high_bytes = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = (high_bytes >> (8 - kShift)) & ((0x7FU << kShift) * kBoth);
  // Only the NaN code carries out of its seven bits. The carry then fills the rest of the exponent.
  const uint32_t carries = (magnitudes + (1U << kShift) * kBoth) & ((0x80U << kShift) * kBoth);
  const uint32_t signs = high_bytes & (0x8000U * kBoth);
  return ptx::multiply_pairs<Half>((carries * kUpperExponentOnes + magnitudes) | signs, kRepair);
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
  } else if constexpr (std::is_same_v<F, Fp8E4m3> && ptx::kHasFp8) {
    return from_float16(ptx::e4m3_to_float16_pair(codes));
  } else if constexpr (std::is_same_v<F, Fp8E4m3>) {
    return spread_e4m3<Half>(codes);
  } else {
    const auto first = static_cast<uint8_t>(codes);
    const auto second = static_cast<uint8_t>(codes >> 8);
    return ptx::narrow_pair<Half>(F::decode(&first, 0), F::decode(&second, 0));
  }
}

}  // namespace tightbit::cuda
