// Floats to codes, a chunk at a time, with the bytes of the scalar definitions.
#pragma once

#include "cuda/convert/floats.cuh"
#include "formats/registry.h"

namespace tightbit::cuda {

/// The codes of a chunk. Those of 4 bits take only the first word.
using CodeChunk = Chunk<uint8_t>;

/// Whether all the chunks of these floats, and of their codes, are whole and aligned.
inline bool has_whole_chunks(const View& floats, const View& codes, int format) {
  return floats.shape.columns % kChunk == 0 && has_aligned_rows(floats, sizeof(uint4)) &&
         has_aligned_rows(codes, code_bits(format));
}

/// The chunk that starts at the value in `column`. It takes as many bytes as a code has bits.
TB_DEVICE CodeChunk load_whole_codes(const uint8_t* row, int bits, int64_t column) {
  if (bits == 8) return *reinterpret_cast<const CodeChunk*>(row + column);
  return {{*reinterpret_cast<const uint32_t*>(row + (column >> 1))}};
}

TB_DEVICE CodeChunk load_codes(int bits, const View& codes, Position at) {
  at.column = at.column * bits / 8;
  return CodeChunk::load(element<uint8_t>(codes, at), codes.strides.column,
                         min(chunk_length(at.column, codes.shape.columns), bits));
}

TB_DEVICE void store_codes(const CodeChunk& chunk, int bits, const MutableView& codes,
                           Position at) {
  at.column = at.column * bits / 8;
  uint8_t* first = element<uint8_t>(codes, at);
  const int bytes = min(chunk_length(at.column, codes.shape.columns), bits);
  if (bytes == sizeof(uint32_t) && codes.strides.column == 1 &&
      is_aligned(first, sizeof(uint32_t))) {
    *reinterpret_cast<uint32_t*>(first) = chunk.words[0];
  } else {
    chunk.store(first, codes.strides.column, bytes);
  }
}

/// Correctly rounded division of many values by one scale.
///
/// With a correctly rounded reciprocal, one residual correction makes the quotient faithful, and a
/// second makes it correctly rounded (Markstein's theorem). For a 16-bit value the first is enough:
/// that holds for every pair of significands. For any value, the first leaves the quotient on the
/// right side of each number of 8 significant bits, or rightly on it, and so of each tie between
/// two codes that have no zero point. Quotients small enough to underflow on the way round to a
/// zero code in every format, and this order of signs keeps the sign of that zero.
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

  /// It has the code of the correctly rounded quotient, where there is no zero point.
  [[nodiscard]] TB_DEVICE float faithful(float value) const {
    return corrected(value * reciprocal_, value);
  }

  [[nodiscard]] TB_DEVICE float quotient(float value) const {
    return std::is_same_v<Float, Float32> ? corrected(faithful(value), value) : faithful(value);
  }

 private:
  [[nodiscard]] TB_DEVICE float corrected(float quotient, float value) const {
    return fmaf(-fmaf(quotient, scale_, -value), reciprocal_, quotient);
  }

  float scale_;
  float reciprocal_;
};

/// Four E2M1 codes, in the low half of a word, for quotients that are not NaN.
///
/// As a function of a magnitude, the unrounded code is the least of three lines and of 7. Adding
/// 2^23 rounds each line to a whole number, ties to even, in the low bits.
TB_DEVICE uint32_t encode_e2m1(float a, float b, float c, float d) {
  constexpr float kRounder = 0x1p23F;
  uint32_t codes = 0;
#pragma unroll
  for (const float quotient : {d, c, b, a}) {
    const float magnitude = fabsf(quotient);
    const uint32_t code = min(
        min(bits_of(fmaf(magnitude, 2.0F, kRounder)), bits_of(magnitude + (kRounder + 2.0F))),
        min(bits_of(fmaf(magnitude, 0.5F, kRounder + 4.0F)), bits_of(kRounder + E2m1::kMaxCode)));
    codes = __funnelshift_l(bits_of(quotient), codes, 1) * E2m1::kSignBit + code;
  }
  return codes;
}

/// The format to encode, and whether the target may use its own FP8 conversions.
struct Encoder {
  int format;
  int bits;
  bool has_fp8_cvt;

  Encoder(int format, const Target& target)
      : format(format),
        bits(code_bits(format)),
        has_fp8_cvt(target.features.has(Feature::fp8_mma)) {}

  /// Calls `store(i, codes)` for each chunk. No magnitude in them is above `largest`.
  /// The format is one of `formats`.
  template <class Float, class Formats, int Count, class Store>
  TB_DEVICE void encode(Formats formats, const FloatChunk<Float> (&chunks)[Count],
                        const Scaling& scaling, float largest, const Store& store) const {
    const bool done = visit_format(format, formats, [&]<class F>(F) {
      return encode_quickly<F, Float>(chunks, scaling, largest, store);
    });
    if (!done) encode_slowly<Float>(chunks, scaling, store);
  }

 private:
  template <class Float, int Count, class Store, class EncodeFour>
  TB_DEVICE static void for_each_four(const FloatChunk<Float> (&chunks)[Count], int bits,
                                      const Store& store, const EncodeFour& encode_four) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      float values[kChunk];
      widen<Float>(chunks[i], values);
      const uint32_t low = encode_four(values[0], values[1], values[2], values[3]);
      const uint32_t high = encode_four(values[4], values[5], values[6], values[7]);
      store(i, CodeChunk{{bits == 8 ? low : __byte_perm(low, high, 0x5410), high}});
    }
  }

  /// False, having done nothing, if this format or this scaling has no quick way.
  template <class F, class Float, int Count, class Store>
  TB_DEVICE bool encode_quickly(const FloatChunk<Float> (&chunks)[Count], const Scaling& scaling,
                                float largest, const Store& store) const {
    // Under a zero point this near, saturating a quotient to int32 cannot change its code.
    constexpr int32_t kNear = 1 << 30;
    const int32_t zero_point = scaling.zero_point;
    const Divider<Float> divider(scaling.scale);
    if (!divider.takes(largest) || zero_point <= -kNear || zero_point >= kNear) return false;
    const auto run_on_values = [&](const auto& encode_four) {
      for_each_four<Float>(chunks, F::kCodeBits, store, encode_four);
      return true;
    };
    const auto run = [&](const auto& encode_four) {
      return run_on_values(
          [&](auto... values) { return encode_four(divider.faithful(values)...); });
    };
    const auto shifted = [&](float value, int32_t by) {
      return ptx::add_saturating(__float2int_rn(divider.quotient(value)), by);
    };

    if constexpr (std::is_same_v<F, Int8>) {
      if (zero_point == 0)
        return run([](auto... quotients) { return ptx::pack_int8(__float2int_rn(quotients)...); });
      return run_on_values(
          [&](auto... values) { return ptx::pack_int8(shifted(values, zero_point)...); });
    } else if constexpr (std::is_same_v<F, Int4>) {
      return run_on_values([&](auto... values) {
        return ptx::pack_uint4(shifted(values, zero_point + kNibbleOrigin)...);
      });
    } else if constexpr (std::is_base_of_v<Floating<E2m1>, F>) {
      return run(encode_e2m1);
    } else if constexpr (ptx::kHasFp8 &&
                         (std::is_base_of_v<Floating<E4m3>, F> || std::is_same_v<F, Fp8E5m2>)) {
      return has_fp8_cvt && run([](auto... quotients) {
               return ptx::encode_fp8<typename F::Element>(quotients...);
             });
    } else {
      return false;
    }
  }

  template <class Float, int Count, class Store>
  TB_DEVICE void encode_slowly(const FloatChunk<Float> (&chunks)[Count], const Scaling& scaling,
                               const Store& store) const {
    for_each_four<Float>(chunks, bits, store,
                         [&](auto... values) { return in_software(format, scaling, values...); });
  }

  /// Out of line, so that each kernel holds one copy of every format's encoder.
  __device__ __noinline__ static uint32_t in_software(int format, Scaling scaling, float a, float b,
                                                      float c, float d) {
    const float quotients[] = {a / scaling.scale, b / scaling.scale, c / scaling.scale,
                               d / scaling.scale};
    return visit_format(format, [&]<class F>(F) {
      uint32_t codes = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes |= uint32_t{F::encode(quotients[i], scaling.zero_point)} << (i * F::kCodeBits);
      return codes;
    });
  }
};

/// The formats whose blocks may have any shape.
using FreeFormats = FormatList<Fp8E4m3, Int8, Int4, Fp8E5m2, Fp8E4m3Fnuz, Fp8E5m2Fnuz, Nf4>;
/// Those of fixed_blocks.cu.
using FixedFormats = FormatList<Nvfp4, Mxfp4, Mxfp8>;
static_assert(count_of(FreeFormats{}) + count_of(FixedFormats{}) == count_of(ElementFormats{}),
              "a new format joins one of these two lists");

/// `choose_scaling`, for a job in any of those.
TB_DEVICE Scaling scaling_for(const Quantize& job, const Range& range) {
  return visit_format(job.format, FreeFormats{},
                      [&]<class F>(F) { return choose_scaling<F>(range, job.policy); });
}

/// The symmetric scales of `choose_scaling`, for any of ByteFormats with no branch on which.
class ByteScaleRule {
 public:
  ByteScaleRule(int format, const ScalePolicy& policy)
      : policy_(policy),
        qmax_(visit_format(format, ByteFormats{}, []<class F>(F) { return F::kQMax; })) {}

  [[nodiscard]] TB_DEVICE float scale_for(float largest) const {
    float amax = max_of(largest, policy_.amax_floor);
    if (policy_.amax_ceiling != nullptr) amax = min_of(amax, *policy_.amax_ceiling);
    return is_finite(largest) ? finish_scale<Int8>(amax / qmax_, policy_) : float_of(kFloatNanBits);
  }

 private:
  ScalePolicy policy_;
  float qmax_;
};

/// Whether every chunk lies within one block of the table.
inline bool chunks_share_entries(const ScaleTable& table) {
  return !table.varies_along_rows() || table.block_columns % kChunk == 0;
}

}  // namespace tightbit::cuda
