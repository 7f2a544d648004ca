// Conversions and packed arithmetic. A "pair" is two 16-bit floats in a word, the first one low.
#pragma once

#include <type_traits>

#include "cuda/ptx/control.cuh"
#include "numeric/floats.h"

namespace tightbit::cuda::ptx {

/// Whether the code being compiled has the FP8 conversions below.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
inline constexpr bool kHasFp8 = true;
#else
inline constexpr bool kHasFp8 = false;
#endif

/// Two codes, the first one low: nearest, ties to even, saturating.
template <class Element>
TB_DEVICE uint16_t encode_fp8(float first, float second) {
  uint16_t codes = 0;
  if constexpr (std::is_same_v<Element, E4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  } else {
    static_assert(std::is_same_v<Element, E5m2>);
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  }
  return codes;
}

/// Four. Joined in this way, the halves take no instruction beyond their conversions.
template <class Element>
TB_DEVICE uint32_t encode_fp8(float a, float b, float c, float d) {
  uint32_t codes = 0;
  asm("mov.b32 %0, {%1, %2};"
      : "=r"(codes)
      : "h"(encode_fp8<Element>(a, b)), "h"(encode_fp8<Element>(c, d)));
  return codes;
}

TB_DEVICE uint32_t e4m3_to_float16_pair(uint32_t codes) {
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
  return pair;
}

TB_DEVICE float approximate_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

TB_DEVICE float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

TB_DEVICE int32_t add_saturating(int32_t a, int32_t b) {
  asm("add.sat.s32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

/// Four integers, saturated to a byte each, the first one lowest.
TB_DEVICE uint32_t pack_int8(int32_t a, int32_t b, int32_t c, int32_t d) {
  uint32_t word = 0;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(d), "r"(c));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(b), "r"(a));
  return word;
}

/// The same into unsigned nibbles.
TB_DEVICE uint32_t pack_uint4(int32_t a, int32_t b, int32_t c, int32_t d) {
  uint32_t word = 0;
  asm("cvt.pack.sat.u4.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(d), "r"(c));
  asm("cvt.pack.sat.u4.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(b), "r"(a));
  return word;
}

template <class Half>
TB_DEVICE uint32_t narrow_pair(float first, float second) {
  uint32_t pair = 0;
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class Half>
TB_DEVICE float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<Half, Float16>) {
    float2 values;
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %2;\ncvt.f32.f16 %0, a;\ncvt.f32.f16 %1, b;\n}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  } else {
    return {float_of(pair << 16), float_of(pair & 0xFFFF0000U)};
  }
}

/// One half of a pair, in both. The instruction that uses it does this for nothing.
TB_DEVICE uint32_t repeat_half(uint32_t pair, int half) {
  if (half == 0) {
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %0;\nmov.b32 %0, {a, a};\n}" : "+r"(pair));
  } else {
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %0;\nmov.b32 %0, {b, b};\n}" : "+r"(pair));
  }
  return pair;
}

/// (word & mask) | ones, in one instruction, which the compiler will not make of two constants.
TB_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t ones) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(ones));
  return word;
}

/// The compiler would rather select an address, which takes an array out of registers.
TB_DEVICE uint32_t select(bool condition, uint32_t if_true, uint32_t if_false) {
  asm("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\nselp.b32 %0, %0, %1, p;\n}"
      : "+r"(if_true)
      : "r"(if_false), "r"(int{condition}));
  return if_true;
}

/// (word & mask) ^ flips, in one instruction.
TB_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

/// The bytes of a table of eight that the four low nibbles of `selectors`, each below 8, name.
TB_DEVICE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

/// a * b + c, with one rounding. Keeps subnormals.
template <class Half>
TB_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// sm_80 has no plain bfloat16 product or difference.

template <class Half>
TB_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kNegativeZeros = 0x80008000U;
  return multiply_add_pairs<Half>(a, b, kNegativeZeros);
}

template <class Half>
TB_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusOnes = std::is_same_v<Half, Float16> ? 0xBC00BC00U : 0xBF80BF80U;
  return multiply_add_pairs<Half>(b, kMinusOnes, a);
}

/// Updates the least and the greatest of a run of words, each one fp32 or a pair. NaN wins both.
template <class Float>
TB_DEVICE void extend_range(uint32_t& lowest, uint32_t& highest, uint32_t low, uint32_t high) {
  if constexpr (std::is_same_v<Float, Float32>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+r"(lowest) : "r"(low));
    asm("max.NaN.f32 %0, %0, %1;" : "+r"(highest) : "r"(high));
  } else if constexpr (std::is_same_v<Float, Float16>) {
    asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(lowest) : "r"(low));
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(highest) : "r"(high));
  } else {
    asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(lowest) : "r"(low));
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(highest) : "r"(high));
  }
}

}  // namespace tightbit::cuda::ptx
