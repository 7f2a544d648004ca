// Floats to codes, a chunk at a time, with the bytes of the scalar definitions.
#pragma once

#include "cuda/convert/walk.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "formats/registry.h"
#include "formats/scaling.h"

namespace tightbit::cuda {

template <class Float>
using FloatChunk = Chunk<std::conditional_t<std::is_same_v<Float, Float32>, uint32_t, uint16_t>>;
using CodeChunk = Chunk<uint8_t>;

template <class Float>
TB_DEVICE void widen(const FloatChunk<Float>& chunk, float (&values)[kChunk]) {
#pragma unroll
  for (int i = 0; i < chunk.kWords; ++i) {
    if constexpr (std::is_same_v<Float, Float32>) {
      values[i] = float_of(chunk.words[i]);
    } else {
      const float2 pair = ptx::widen_pair<Float>(chunk.words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <class Float>
TB_DEVICE FloatChunk<Float> narrow(const float (&values)[kChunk]) {
  FloatChunk<Float> chunk;
#pragma unroll
  for (int i = 0; i < chunk.kWords; ++i) {
    if constexpr (std::is_same_v<Float, Float32>) {
      chunk.words[i] = bits_of(values[i]);
    } else {
      chunk.words[i] = ptx::narrow_pair<Float>(values[2 * i], values[2 * i + 1]);
    }
  }
  return chunk;
}

/// Correctly rounded division of many values by one scale.
///
/// With a correctly rounded reciprocal, one residual correction makes the quotient faithful, and a
/// second makes it correctly rounded (Markstein's theorem), provided that nothing overflows or
/// underflows. Quotients too small for that round to a zero code in every format, and this order
/// of signs keeps the sign of that zero.
class Divider {
 public:
  /// `largest` bounds the magnitudes that will be divided, if a bound is known.
  TB_DEVICE explicit Divider(float scale, float largest = float_of(kFloatInfinityBits))
      : scale_(scale),
        reciprocal_(1.0F / scale),
        ordinary_(scale >= 1.0F / kOrdinaryScale && scale <= kOrdinaryScale),
        bounded_(largest <= scale * kSaturatedQuotient) {}

  TB_DEVICE void divide(float (&values)[kChunk]) const {
    if (!ordinary_) {
#pragma unroll
      for (float& value : values) value /= scale_;
      return;
    }
    if (!bounded_) {
#pragma unroll
      for (float& value : values) value = ptx::clamp_magnitude(value, scale_ * kSaturatedQuotient);
    }
#pragma unroll
    for (float& value : values) value = corrected(corrected(value * reciprocal_, value), value);
  }

 private:
  static constexpr float kOrdinaryScale = 0x1p60F;
  /// From here up, every quotient has the same code.
  static constexpr float kSaturatedQuotient = 0x1p40F;

  [[nodiscard]] TB_DEVICE float corrected(float quotient, float value) const {
    return fmaf(-fmaf(quotient, scale_, -value), reciprocal_, quotient);
  }

  float scale_;
  float reciprocal_;
  bool ordinary_;
  bool bounded_;
};

/// The format to encode, and whether the target may use its own FP8 conversions.
struct Encoder {
  int format;
  bool use_fp8_unit;

  Encoder(int format, const Target& target)
      : format(format), use_fp8_unit(target.level == kHopper) {}

  [[nodiscard]] TB_DEVICE CodeChunk encode(const float (&quotients)[kChunk],
                                           int32_t zero_point) const {
    // Under a zero point this near, saturating a quotient to int32 cannot change its code.
    constexpr int32_t kNear = 1 << 30;
    if constexpr (ptx::kHasFp8) {
      if (use_fp8_unit && format == kFormatId<Fp8E4m3>) return in_hardware<E4m3>(quotients);
      if (use_fp8_unit && format == kFormatId<Fp8E5m2>) return in_hardware<E5m2>(quotients);
    }
    if (format == kFormatId<Int8> && zero_point > -kNear && zero_point < kNear) {
      const auto code = [&](int i) {
        return ptx::add_saturating(__float2int_rn(quotients[i]), zero_point);
      };
      return {{ptx::pack_int8(code(0), code(1), code(2), code(3)),
               ptx::pack_int8(code(4), code(5), code(6), code(7))}};
    }
    return {
        {in_software(format, zero_point, quotients[0], quotients[1], quotients[2], quotients[3]),
         in_software(format, zero_point, quotients[4], quotients[5], quotients[6], quotients[7])}};
  }

 private:
  template <class Element>
  TB_DEVICE static CodeChunk in_hardware(const float (&quotients)[kChunk]) {
    const auto word = [&](int i) {
      return __byte_perm(ptx::encode_fp8<Element>(quotients[i], quotients[i + 1]),
                         ptx::encode_fp8<Element>(quotients[i + 2], quotients[i + 3]), 0x5410);
    };
    return {{word(0), word(4)}};
  }

  /// Out of line, so that each kernel holds one copy of every format's encoder.
  __device__ __noinline__ static uint32_t in_software(int format, int32_t zero_point, float a,
                                                      float b, float c, float d) {
    return visit_format(format, [&]<class F>(F) {
      const auto code = [&](float quotient) { return uint32_t{F::encode(quotient, zero_point)}; };
      return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
    });
  }
};

/// Whether every chunk lies within one block of the table.
template <class T>
bool chunks_share_entries(const BlockTable<T>& table) {
  return !table.varies_along_rows() || table.block_columns % kChunk == 0;
}

}  // namespace tightbit::cuda
