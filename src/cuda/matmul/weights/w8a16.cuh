// Scheme::w8a16: rows of 8-bit codes to 16-bit operands.
//
// A lane needs two neighbouring codes out of every eight, so it loads two bytes at a time. That
// costs more loads than a permuted layout would, but one packed weight then serves the 8-bit tensor
// cores too.
#pragma once

#include "cuda/matmul/common/block_scales.cuh"
#include "cuda/matmul/weights/multipliers.cuh"

namespace tightbit::cuda {

/// The codes for one fragment of the warp's rows, which start at `rows` in a swizzled tile.
template <int RowBytes>
TB_DEVICE void load_byte_pairs(SharedAddress rows, int part, uint32_t (&a)[kSteps][4]) {
  const SharedAddress lane_bytes = rows + lane_index() % 4 * 2;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const SharedAddress piece =
        lane_bytes + swizzled<RowBytes>(accumulator_row(0), part * kSteps + step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[step][i] = ptx::load_shared<uint16_t>(piece + i % 2 * 8 * RowBytes + i / 2 * 8);
    }
  }
}

/// Row-major codes take too many registers to be loaded early, so `load` only says where they are.
struct FragmentPlace {
  SharedAddress stage;
  int part;
};

/// With `MayFold`, any block scales are part of the decoded values, which rounds those.
template <class Half, int StageK, bool MayFold>
class W8A16Decoder {
 public:
  /// The variant for INT8 with no zero points, which takes half the instructions.
  struct Symmetric {};

  W8A16Decoder() = default;
  TB_DEVICE W8A16Decoder(const Matmul& product, const WarpPlace& place)
      : format_(product.w.format),
        is_symmetric_(product.w.is<Int8>() && !product.w.zero_point.present()),
        rows_(place.row * StageK) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t channel = min_of<int64_t>(
          place.first_channel + place.row + accumulator_row(2 * half), product.n - 1);
      origins_[half] = int8_origin(product.w.zero_point.at({0, channel, 0}, 0));
      if constexpr (MayFold)
        scale_rows_[half] = first_block_scale(product.w.block_scale, channel, product.n);
    }
    if constexpr (MayFold) {
      product_ = &product;
      if (scale_rows_[0] != nullptr) fetch_scales(place.first_fragment);
    }
  }

  template <class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    if (is_symmetric_) return visitor(Symmetric{});
    visit_format(format_, ByteFormats{}, visitor);
  }

  template <class F>
  TB_DEVICE static FragmentPlace load(F /*variant*/, SharedAddress stage, int part) {
    return {stage, part};
  }

  template <class F>
  TB_DEVICE void decode(F /*variant*/, FragmentPlace raw, int next_fragment,
                        uint32_t (&a)[kSteps][4]) {
    load_byte_pairs<StageK>(raw.stage + rows_, raw.part, a);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (std::is_same_v<F, Symmetric>) {
          a[step][i] = decode_symmetric(a[step][i]);
        } else {
          a[step][i] = decode_pair<F, Half>(a[step][i], origins_[i % 2]);
        }
      }
    }
    if constexpr (MayFold) {
      if (scale_rows_[0] == nullptr) return;
      const auto multipliers = Multipliers<Half, ScaleCoding::float16>::of(scales_);
      fetch_scales(next_fragment);
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i)
        a[i / 4][i % 4] = multipliers.times(a[i / 4][i % 4], i % 2);
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&acc)[Count]) const {
    const float factor = is_symmetric_ && !kIsFloat16 ? 0x1p6F : 1.0F;
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= factor;
  }

 private:
  static constexpr bool kIsFloat16 = Nibbles<Half>::kIsFloat16;

  /// Each code, made unsigned, becomes the low byte of a float that counts in it: from 1024 in
  /// float16, and from zero, in steps of 2^-133, in bfloat16. That leaves it 2^6 times too small.
  TB_DEVICE static uint32_t decode_symmetric(uint32_t codes) {
    constexpr uint32_t kFirst = kIsFloat16 ? Nibbles<Half>::kCounters : 0;
    constexpr uint32_t kOrigin = kFirst | 0x80U * kBothHalves;
    const uint32_t counts = __byte_perm(codes, 0, 0x4140) ^ kOrigin;
    if constexpr (kIsFloat16) return ptx::subtract_pairs<Half>(counts, kOrigin);
    return ptx::multiply_add_pairs<Half>(counts, Half::narrow(0x1p127F) * kBothHalves,
                                         Half::narrow(-2.0F) * kBothHalves);
  }

  TB_DEVICE void fetch_scales(int fragment) {
    const int column = min(fragment * kFragmentK, static_cast<int>(product_->k) - 1);
    const int64_t offset = block_scale_offset(product_->w.block_scale, column / kTileK);
    scales_ = {scale_rows_[0][offset], scale_rows_[1][offset]};
  }

  const Matmul* product_;
  const float* scale_rows_[2];
  /// Of the next fragment.
  float2 scales_;
  int format_;
  bool is_symmetric_;
  int rows_;
  float origins_[2];
};

}  // namespace tightbit::cuda
