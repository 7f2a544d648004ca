// Floats to codes, a chunk at a time, with the bytes of the scalar definitions.
#pragma once

#include "cuda/convert/floats.cuh"
#include "formats/registry.h"

namespace tightbit::cuda {

using CodeChunk = Chunk<uint8_t>;

/// Correctly rounded division of many values by one scale.
///
/// With a correctly rounded reciprocal, one residual correction makes the quotient faithful, and a
/// second makes it correctly rounded (Markstein's theorem). For a 16-bit value the first is enough:
/// that holds for every pair of significands. Quotients small enough to underflow on the way round
/// to a zero code in every format, and this order of signs keeps the sign of that zero.
template <class Float>
class Divider {
 public:
  TB_DEVICE explicit Divider(float scale) : scale_(scale), reciprocal_(1.0F / scale) {}

  /// Whether nothing overflows for values up to `largest`.
  [[nodiscard]] TB_DEVICE bool takes(float largest) const {
    constexpr float kFarthestScale = 0x1p60F;
    constexpr float kLargestQuotient = 0x1p40F;
    return scale_ >= 1.0F / kFarthestScale && scale_ <= kFarthestScale &&
           largest <= scale_ * kLargestQuotient;
  }

  [[nodiscard]] TB_DEVICE float quotient(float value) const {
    const float faithful = corrected(value * reciprocal_, value);
    return std::is_same_v<Float, Float32> ? corrected(faithful, value) : faithful;
  }

 private:
  [[nodiscard]] TB_DEVICE float corrected(float quotient, float value) const {
    return fmaf(-fmaf(quotient, scale_, -value), reciprocal_, quotient);
  }

  float scale_;
  float reciprocal_;
};

/// The largest magnitude in some chunks. It is NaN if any of them is.
template <class Float, int Count>
TB_DEVICE float largest_magnitude(const FloatChunk<Float> (&chunks)[Count]) {
  Extremes<Float> extremes;
#pragma unroll
  for (const FloatChunk<Float>& chunk : chunks) extremes.include(chunk);
  const Range range = extremes.range();
  return max_of(range.highest, -range.lowest);
}

/// The format to encode, and whether the target may use its own FP8 conversions.
struct Encoder {
  int format;
  bool use_fp8_unit;

  Encoder(int format, const Target& target)
      : format(format), use_fp8_unit(target.level == kHopper) {}

  /// Calls `store(i, codes)` for each chunk. No magnitude in them is above `largest`.
  template <class Float, int Count, class Store>
  TB_DEVICE void encode(const FloatChunk<Float> (&chunks)[Count], const Scaling& scaling,
                        float largest, const Store& store) const {
    const Divider<Float> divider(scaling.scale);
    const auto run = [&](const auto& encode_four) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        float values[kChunk];
        widen<Float>(chunks[i], values);
        store(i, CodeChunk{{encode_four(values[0], values[1], values[2], values[3]),
                            encode_four(values[4], values[5], values[6], values[7])}});
      }
    };
    const auto run_divided = [&](const auto& encode_four) {
      run([&](auto... values) { return encode_four(divider.quotient(values)...); });
    };

    // Under a zero point this near, saturating a quotient to int32 cannot change its code.
    constexpr int32_t kNear = 1 << 30;
    const int32_t zero_point = scaling.zero_point;
    if (divider.takes(largest)) {
      if constexpr (ptx::kHasFp8) {
        if (use_fp8_unit && format == kFormatId<Fp8E4m3>) return run_divided(in_hardware<E4m3>);
        if (use_fp8_unit && format == kFormatId<Fp8E5m2>) return run_divided(in_hardware<E5m2>);
      }
      if (format == kFormatId<Int8> && zero_point == 0) {
        return run_divided(
            [](auto... quotients) { return ptx::pack_int8(__float2int_rn(quotients)...); });
      }
      if (format == kFormatId<Int8> && zero_point > -kNear && zero_point < kNear) {
        return run_divided([&](auto... quotients) {
          return ptx::pack_int8(ptx::add_saturating(__float2int_rn(quotients), zero_point)...);
        });
      }
    }
    run([&](auto... values) { return in_software(format, scaling, values...); });
  }

 private:
  template <class Element>
  TB_DEVICE static uint32_t in_hardware(float a, float b, float c, float d) {
    return __byte_perm(ptx::encode_fp8<Element>(a, b), ptx::encode_fp8<Element>(c, d), 0x5410);
  }

  /// Out of line, so that each kernel holds one copy of every format's encoder.
  __device__ __noinline__ static uint32_t in_software(int format, Scaling scaling, float a, float b,
                                                      float c, float d) {
    return visit_format(format, [&]<class F>(F) {
      const auto code = [&](float value) {
        return uint32_t{F::encode(value / scaling.scale, scaling.zero_point)};
      };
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
