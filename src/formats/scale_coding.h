// How scales and zero points are stored.
#pragma once

#include "numeric/floats.h"

namespace tightbit {

enum class ScaleCoding : uint8_t { float32, float16, bfloat16, e4m3, e8m0 };

/// An exponent field with no sign and no mantissa: 2^-127 to 2^127, then NaN.
struct E8m0 {
  static constexpr uint32_t kNanCode = 0xFF;
  static constexpr uint32_t kLeastBits = 1U << (kFloatMantissaBits - 1);

  /// For a power of two in range, or a NaN.
  TB_HD static uint32_t encode(float value) { return magnitude_bits(value) >> kFloatMantissaBits; }
  TB_HD static float decode(uint32_t code) {
    const bool is_special = code == 0 || code == kNanCode;
    return float_of(code << kFloatMantissaBits | (is_special ? kLeastBits : 0));
  }
};

/// Reads and writes the entries of a table of scales.
struct ScaleEntries {
  using Value = float;

  ScaleCoding coding = ScaleCoding::float32;

  [[nodiscard]] TB_HD int bytes() const {
    return coding == ScaleCoding::float32 ? 4 : coding <= ScaleCoding::bfloat16 ? 2 : 1;
  }

  [[nodiscard]] TB_HD float load(const void* data, int64_t index) const {
    if (coding <= ScaleCoding::bfloat16) return load_float(data, float_dtype(), index);
    const uint8_t code = static_cast<const uint8_t*>(data)[index];
    return coding == ScaleCoding::e4m3 ? E4m3::decode(code) : E8m0::decode(code);
  }

  /// The coding must hold `scale` exactly.
  TB_HD void store(void* data, int64_t index, float scale) const {
    if (coding <= ScaleCoding::bfloat16) return store_float(data, float_dtype(), index, scale);
    static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(
        coding == ScaleCoding::e4m3 ? E4m3::encode(scale) : E8m0::encode(scale));
  }

 private:
  [[nodiscard]] TB_HD DType float_dtype() const {
    static_assert(static_cast<DType>(ScaleCoding::float16) == DType::float16 &&
                  static_cast<DType>(ScaleCoding::bfloat16) == DType::bfloat16);
    return static_cast<DType>(coding);
  }
};

/// The stored nibble, or zero point of a nibble, that stands for zero.
inline constexpr int kNibbleOrigin = 8;

/// Reads and writes zero points: int32, or bytes that count from kNibbleOrigin.
struct ZeroPointEntries {
  using Value = int32_t;

  bool in_bytes = false;

  [[nodiscard]] TB_HD int bytes() const { return in_bytes ? 1 : 4; }

  [[nodiscard]] TB_HD int32_t load(const void* data, int64_t index) const {
    return in_bytes ? static_cast<const uint8_t*>(data)[index] - kNibbleOrigin
                    : static_cast<const int32_t*>(data)[index];
  }

  TB_HD void store(void* data, int64_t index, int32_t zero_point) const {
    if (in_bytes) {
      static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(zero_point + kNibbleOrigin);
    } else {
      static_cast<int32_t*>(data)[index] = zero_point;
    }
  }
};

}  // namespace tightbit
