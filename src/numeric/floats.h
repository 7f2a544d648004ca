// The three float types that enter and leave the library. Narrowing rounds to nearest, ties to
// even, and overflows to infinity.
#pragma once

#include "base/views.h"
#include "numeric/small_float.h"

namespace tightbit {

struct Float32 {
  using Storage = float;
  static constexpr DType kDType = DType::float32;
  static constexpr float kMax = 0x1.fffffep127F;

  TB_HD static float widen(Storage stored) { return stored; }
  TB_HD static Storage narrow(float value) { return value; }
};

struct Float16 {
  using Storage = uint16_t;
  using Codec = SmallFloat<5, 10, 15, Specials::ieee>;
  static constexpr DType kDType = DType::float16;
  static constexpr float kMax = Codec::kMax;

  TB_HD static float widen(Storage stored) { return Codec::decode(stored); }
  TB_HD static Storage narrow(float value) {
    return static_cast<Storage>(Codec::encode_overflowing(value));
  }
};

struct BFloat16 {
  using Storage = uint16_t;
  static constexpr DType kDType = DType::bfloat16;
  static constexpr float kMax = 0x1.fep127F;

  TB_HD static float widen(Storage stored) { return float_of(uint32_t{stored} << 16); }
  TB_HD static Storage narrow(float value) {
    const uint32_t bits = bits_of(value);
    const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
    return static_cast<Storage>((is_nan(value) ? kFloatNanBits : rounded) >> 16);
  }
};

/// Calls `visitor` with the type above that `dtype` names.
TB_CALLS_EITHER_SIDE
template <class Visitor>
TB_HD decltype(auto) visit_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::bfloat16) return visitor(BFloat16{});
  if (dtype == DType::float16) return visitor(Float16{});
  return visitor(Float32{});
}

TB_HD float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  const uint16_t stored = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::bfloat16 ? BFloat16::widen(stored) : Float16::widen(stored);
}

TB_HD void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == DType::bfloat16 ? BFloat16::narrow(value) : Float16::narrow(value);
  }
}

/// Adding this leaves the nearest integer in the low bits, for magnitudes below 2^22.
inline constexpr float kRounder = 0x1.8p23F;

/// Nearest integer, ties to even, for a magnitude below 2^22.
TB_HD int32_t round_to_int(float value) {
  return static_cast<int32_t>(bits_of(value + kRounder) - bits_of(kRounder));
}

}  // namespace tightbit
