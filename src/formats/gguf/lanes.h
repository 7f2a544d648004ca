// The encoders' arithmetic. They are written once, for a type L whose Floats and Ints are either
// scalars or the compiler's vectors. Lanes never meet, and every step is one correctly rounded
// operation in a fixed order, so a lane gives the same bits on every processor and on the GPU.
#pragma once

#include <type_traits>

#include "formats/gguf/block.h"

// Loops over a group are unrolled on the GPU, to keep it in registers, and those over trials are
// not. TB_UNROLL_GROUP unrolls on the CPU too, so that the places of fields become constants.
#ifdef __CUDA_ARCH__
#define TB_GPU_UNROLL _Pragma("unroll")
#define TB_GPU_NO_UNROLL _Pragma("unroll 1")
#else
#define TB_GPU_UNROLL
#define TB_GPU_NO_UNROLL
#endif
#ifdef __CUDACC__
#define TB_UNROLL_GROUP TB_GPU_UNROLL
#else
#define TB_UNROLL_GROUP _Pragma("GCC unroll 32")
#endif

namespace tightbit::gguf {

/// The scalar L. One for vectors has the same members.
struct OneLane {
  using Floats = float;
  using Ints = int32_t;

  TB_HD static Ints truncate(Floats value) { return static_cast<Ints>(value); }
  TB_HD static Floats to_floats(Ints value) { return static_cast<Floats>(value); }
  TB_HD static Ints narrow_fp16(Floats value) { return Float16::narrow(value); }
  TB_HD static Floats widen_fp16(Ints bits) { return Float16::widen(static_cast<uint16_t>(bits)); }
  /// A NaN gives `lowest`. At a bound of zero, the result's sign does not matter.
  TB_HD static Floats bounded(Floats value, float lowest, float highest) {
    value = value > lowest ? value : lowest;
    return value < highest ? value : highest;
  }
};

/// The same number in every lane.
template <class V, class T>
TB_HD V all(T value) {
  return value - V{};
}

template <class L>
TB_HD typename L::Floats magnitude(typename L::Floats value) {
  if constexpr (std::is_same_v<decltype(value), float>) {
    return __builtin_fabsf(value);
  } else {
    const auto bits = __builtin_bit_cast(typename L::Ints, value);
    return __builtin_bit_cast(typename L::Floats, bits & int32_t{~kFloatSignBit});
  }
}

/// Zero for a number so small that its inverse could overflow. No float16 scale is near that.
template <class L>
TB_HD typename L::Floats inverse_or_zero(typename L::Floats value) {
  using Floats = typename L::Floats;
  const auto is_usable = magnitude<L>(value) > 0x1p-100F;
  return is_usable ? 1.0F / (is_usable ? value : all<Floats>(1.0F)) : Floats{};
}

/// The levels of a Code, which ascend with its bits if they are uneven.
template <class Code, class L>
struct Levels {
  using Floats = typename L::Floats;
  using Ints = typename L::Ints;

  TB_HD static Floats nearest(Floats number) {
    if constexpr (Code::kIsUniform) {
      return (L::bounded(number, Code::kMin, Code::kMax) + kRounder) - kRounder;
    } else {
      return climb<Floats>(number, all<Floats>(float{Code::kMin}));
    }
  }

  TB_HD static Ints bits_of_nearest(Floats number) {
    if constexpr (Code::kIsUniform) {
      const Floats rounded = L::bounded(number, Code::kMin, Code::kMax) + kRounder;
      return bits_of_level(__builtin_bit_cast(Ints, rounded) - int32_t{bits_of(kRounder)});
    } else {
      return climb<Ints>(number, Ints{});
    }
  }

  TB_HD static Ints bits_of_level(Ints level)
    requires(Code::kIsUniform)
  {
    return (level - Code::kMin) ^ int32_t { Code::kFlip };
  }

 private:
  /// Takes each level, or its bits, that is nearer than the one below.
  template <class Result, int Bits = 1>
  TB_HD static Result climb(Floats number, Result below) {
    if constexpr (Bits == 1 << Code::kBits) {
      return below;
    } else {
      constexpr float kLevel = Code::value(Bits);
      constexpr float kHalfway = 0.5F * (kLevel + Code::value(Bits - 1));
      if constexpr (std::is_same_v<Result, Floats>) {
        return climb<Result, Bits + 1>(number, number > kHalfway ? all<Floats>(kLevel) : below);
      } else {
        return climb<Result, Bits + 1>(number, number > kHalfway ? all<Ints>(Bits) : below);
      }
    }
  }
};

/// A float16, as stored and as a number.
template <class L>
struct Half {
  using Floats = typename L::Floats;

  typename L::Ints bits{};
  Floats value{};

  TB_HD static Floats saturated(Floats number) {
    return L::bounded(number, -Float16::kMax, Float16::kMax);
  }

  TB_HD static Half nearest(Floats number) {
    const auto bits = L::narrow_fp16(saturated(number));
    return {bits, L::widen_fp16(bits)};
  }

  /// Rounds away from zero, so that a scale among the subnormals still reaches its values.
  TB_HD static Half covering(Floats number) {
    const Half near = nearest(number);
    const auto bits =
        magnitude<L>(near.value) < magnitude<L>(saturated(number)) ? near.bits + 1 : near.bits;
    return {bits, L::widen_fp16(bits)};
  }
};

}  // namespace tightbit::gguf
