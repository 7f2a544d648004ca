// Scheme::wna16: INT4, NVFP4 and MX codes in the standard layout, to scaled 16-bit operands.
//
// A lane loads just the byte or two that each register needs. Scales and zero points may have any
// strides, so they come straight from global memory, a fragment ahead.
#pragma once

#include "cuda/matmul/weights/multipliers.cuh"
#include "cuda/matmul/weights/w8a16.cuh"

namespace tightbit::cuda {

template <class Half, int StageK>
class WNA16Decoder {
 public:
  WNA16Decoder() = default;
  TB_DEVICE WNA16Decoder(const Matmul& product, const WarpPlace& place)
      : product_(&product),
        row_(place.row),
        factors_(Nibbles<Half>::kIsFloat16 ? product.w.normalizers : nullptr, product.n, place,
                 2 * kFloat16Normalizer) {
    const Operand& w = product.w;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t channel = min_of<int64_t>(
          place.first_channel + place.row + accumulator_row(2 * half), product.n - 1);
      scale_rows_[half] = static_cast<const uint8_t*>(w.block_scale.data) +
                          w.block_scale.row_offset(w.block_scale.block_row(channel)) *
                              w.block_scale.entries.bytes();
      zero_point_rows_[half] = static_cast<const uint8_t*>(w.zero_point.data) +
                               w.zero_point.row_offset(w.zero_point.block_row(channel));
      zero_points_[half] = kNibbleOrigin;
    }
    visit([&]<class F>(F) { fetch<F>(place.first_fragment); });
  }

  template <class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    visit_format(product_->w.format, WNA16Formats{}, visitor);
  }

  template <class F>
  TB_DEVICE static FragmentPlace load(F /*variant*/, SharedAddress stage, int part) {
    return {stage, part};
  }

  template <class F>
  TB_DEVICE void decode(F /*variant*/, FragmentPlace raw, int next_fragment,
                        uint32_t (&a)[kSteps][4]) {
    decode_codes<F>(raw.stage, raw.part, a);
    if (F::kIsInteger && (has_scales(ScaleCoding::float16) || has_scales(ScaleCoding::float32))) {
      scale<F, ScaleCoding::float16>(next_fragment, a);
    } else {
      scale<F, F::kScaleCoding>(next_fragment, a);
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&acc)[Count]) const {
    if constexpr (Nibbles<Half>::kIsFloat16) factors_.restore(acc, 1.0F);
  }

 private:
  [[nodiscard]] TB_DEVICE bool has_scales(ScaleCoding coding) const {
    return product_->w.block_scale.present() && product_->w.block_scale.entries.coding == coding;
  }

  /// Starts the loads for this lane's step of a fragment. Past the last column, it reads the
  /// last's.
  template <class F>
  TB_DEVICE void fetch(int fragment) {
    using Scale = std::conditional_t<F::kIsInteger, uint16_t, uint8_t>;
    const Operand& w = product_->w;
    const uint32_t column = min(fragment * kFragmentK + lane_index() % 4 * (kFragmentK / kSteps),
                                static_cast<int>(product_->k) - 1);
    const int64_t block =
        F::kIsInteger ? w.block_scale.block_column(column) : column / F::kFormat.block_size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t entry = w.block_scale.column_offset(block);
      if (F::kIsInteger && has_scales(ScaleCoding::float32)) {
        scales_[half] = reinterpret_cast<const uint32_t*>(scale_rows_[half])[entry];
      } else if (w.block_scale.present()) {
        scales_[half] = reinterpret_cast<const Scale*>(scale_rows_[half])[entry];
      }
      if (F::kIsInteger && w.zero_point.present()) {
        zero_points_[half] = zero_point_rows_[half][block * w.zero_point.strides.column];
      }
    }
  }

  /// To the values of the codes. Those of INT4 still count from zero.
  template <class F>
  TB_DEVICE void decode_codes(SharedAddress stage, int part, uint32_t (&a)[kSteps][4]) const {
    constexpr int kPitch = StageK * F::kCodeBits / 8;
    const SharedAddress rows = stage + row_ * kPitch;
    if constexpr (F::kCodeBits == 8) load_byte_pairs<kPitch>(rows, part, a);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (F::kCodeBits == 8) {
          a[step][i] = decode_pair<F, Half>(a[step][i], 0);
        } else {
          const SharedAddress piece =
              rows + lane_index() % 4 + swizzled<kPitch>(accumulator_row(0), part * 2 + step / 2);
          const uint32_t byte =
              ptx::load_shared<uint8_t>(piece + i % 2 * 8 * kPitch + step % 2 * 8 + i / 2 * 4);
          a[step][i] = decode_nibbles<F, Half>(byte * (1U + (1U << 12)), /*origin=*/0);
        }
      }
    }
  }

  /// Float32 scales go the way of float16 ones, which keeps 11 bits or more.
  template <class F, ScaleCoding Coding>
  TB_DEVICE void scale(int next_fragment, uint32_t (&a)[kSteps][4]) {
    const bool present = product_->w.block_scale.present();
    const float2 scales = Coding == ScaleCoding::float16 && has_scales(ScaleCoding::float32)
                              ? float2{float_of(scales_[0]), float_of(scales_[1])}
                              : widen_scales<Coding>(scales_[0], scales_[1]);
    const auto own =
        Multipliers<Half, Coding>::of(present ? factors_.apply(scales) : float2{1.0F, 1.0F});
    const uint32_t own_zero_points = ptx::narrow_pair<Half>(zero_points_[0], zero_points_[1]);
    fetch<F>(next_fragment);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto multipliers = own.of_lane(step);
      const uint32_t zero_points = F::kIsInteger ? from_quad(own_zero_points, step) : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (F::kIsInteger)
          a[step][i] = ptx::subtract_pairs<Half>(a[step][i], ptx::repeat_half(zero_points, i % 2));
        a[step][i] = multipliers.times(a[step][i], i % 2);
      }
    }
  }

  const Matmul* product_;
  int row_;
  RowFactors factors_;
  const uint8_t* scale_rows_[2];
  const uint8_t* zero_point_rows_[2];
  // As they are stored, for the next fragment.
  uint32_t scales_[2] = {};
  uint32_t zero_points_[2];
};

}  // namespace tightbit::cuda
