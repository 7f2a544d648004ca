// Integer arithmetic and the bits of a float.
#pragma once

#include <cstdint>

#include "base/macros.h"

namespace tightbit {

using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr int kFloatMantissaBits = 23;
inline constexpr int kFloatBias = 127;
inline constexpr uint32_t kFloatSignBit = 0x80000000U;
inline constexpr uint32_t kFloatInfinityBits = 0x7F800000U;
inline constexpr uint32_t kFloatNanBits = 0x7FC00000U;

TB_HD constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
TB_HD constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
TB_HD uint32_t magnitude_bits(float value) { return bits_of(value) & ~kFloatSignBit; }
TB_HD bool is_finite(float value) { return magnitude_bits(value) < kFloatInfinityBits; }
TB_HD bool is_nan(float value) { return magnitude_bits(value) > kFloatInfinityBits; }

TB_HD constexpr float power_of_two(int exponent) {
  float value = 1.0F;
  for (int i = 0; i < exponent; ++i) value *= 2.0F;
  for (int i = 0; i > exponent; --i) value *= 0.5F;
  return value;
}

/// For a count that is not negative. Does not overflow, however large the divisor.
template <class Int, class Divisor>
TB_HD constexpr Int ceil_div(Int count, Divisor divisor) {
  return count == 0 ? 0 : static_cast<Int>((count - 1) / divisor + 1);
}

template <class Int, class Step>
TB_HD constexpr Int round_up(Int count, Step step) {
  return static_cast<Int>(ceil_div(count, step) * step);
}

template <class T>
TB_HD constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TB_HD constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

/// A NaN passes through.
template <class T>
TB_HD constexpr T clamped(T value, T lowest, T highest) {
  return min_of(max_of(value, lowest), highest);
}

TB_HD bool is_aligned(const void* pointer, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace tightbit
