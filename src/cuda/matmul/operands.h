// Which pairs of operands the tensor cores take.
#pragma once

#include "backend/matmul.h"

namespace tightbit::cuda {

/// Tuned kernels walk K in blocks of this many elements. Block scales, and the promotion of
/// Hopper's short FP8 sums to fp32, apply between blocks.
inline constexpr int kDepthBlock = 128;

/// The INT4 blocks, in columns, that tuned kernels decode.
inline bool is_tuned_group(int64_t columns) {
  return columns == 32 || columns == 64 || columns % kDepthBlock == 0;
}

/// The outputs that one thread block computes. It may reach past the edges of the product.
struct Tile {
  int first_token;
  int first_channel;
  int tokens;
  int channels;
};

/// The depth blocks that one of `splits` thread blocks sums. Their counts differ by one at most.
struct DepthRange {
  int first;
  int count;

  TB_HD DepthRange(int64_t k, int split, int splits) {
    const auto blocks = static_cast<uint32_t>(ceil_div(k, kDepthBlock));
    first = static_cast<int>(blocks * split / splits);
    count = static_cast<int>(blocks * (split + 1) / splits) - first;
  }
};

/// Tuned kernels index rows, and the bytes within a row, with 32 bits.
inline bool fits_tuned_kernels(const Matmul& product) {
  constexpr int64_t kMaxExtent = int64_t{1} << 29;
  const auto in_whole_blocks = [](const ScaleTable& scale) {
    return !scale.present() || scale.block_columns % kDepthBlock == 0;
  };
  return product.m < kMaxExtent && product.n < kMaxExtent && product.k < kMaxExtent &&
         in_whole_blocks(product.x.block_scale) && in_whole_blocks(product.w.block_scale);
}

inline bool is_int8_pair(const Matmul& product) {
  if (!product.x.is<Int8>() || !product.w.is<Int8>() || !fits_tuned_kernels(product)) return false;
  return product.has_integer_sums() ? product.k <= Matmul::kMaxInt32Depth
                                    : !product.has_zero_points();
}

/// The pairs that Hopper multiplies as they are.
inline bool is_hopper_8bit_pair(const Matmul& product) {
  const bool fp8 =
      product.x.format == product.w.format && (product.w.is<Fp8E4m3>() || product.w.is<Fp8E5m2>());
  return is_int8_pair(product) || (fp8 && fits_tuned_kernels(product));
}

/// 16-bit activations, or 8-bit ones widened to float16, by a weight decoded in registers.
inline bool is_16bit_pair(const Matmul& product) {
  return is_among(product.w.format, ByteFormats{}) &&
         (!product.x.is_quantized() || is_among(product.x.format, ByteFormats{})) &&
         product.x.dtype != DType::float32 && !product.has_integer_sums() &&
         !product.has_x_zero_points() && !product.w.zero_point.varies_along_rows() &&
         fits_tuned_kernels(product);
}

/// Calls `visitor` with the element type of a product that `is_hopper_8bit_pair`.
template <class Visitor>
void visit_8bit(const Matmul& product, const Visitor& visitor) {
  if (product.w.is<Int8>()) return visitor(Int8{});
  if (product.w.is<Fp8E4m3>()) return visitor(Fp8E4m3{});
  visitor(Fp8E5m2{});
}

/// Calls `visitor` with the element type of a product that `is_16bit_pair`, once it is widened.
template <class Visitor>
void visit_16bit(const Matmul& product, const Visitor& visitor) {
  if (product.x.dtype == DType::bfloat16) return visitor(BFloat16{});
  visitor(Float16{});
}

/// Calls `visitor` with whichever of `Sizes` equals `size`, as a type.
template <int... Sizes, class Visitor>
void visit_size(int size, const Visitor& visitor) {
  ((size == Sizes ? visitor(std::integral_constant<int, Sizes>{}) : void()), ...);
}

/// How a kernel multiplies: the type that enters the tensor cores, and whether their sums run the
/// whole length of K, or are scaled and added to fp32 totals after each depth block.
template <class ElementType, bool InBlocks>
struct Arithmetic {
  using Element = ElementType;
  static constexpr bool kInBlocks = InBlocks;
  static constexpr bool kDecodesWeight = requires { Element::kDType; };
  static constexpr int kActivationBytes = kDecodesWeight ? 2 : 1;
  using Partial = std::conditional_t<std::is_same_v<Element, Int8>, int32_t, float>;
  using Total = std::conditional_t<InBlocks, float, Partial>;
};

/// Calls `visitor` with the Arithmetic that this product needs. FP8 sums always go in blocks.
template <class Element, class Visitor>
void visit_arithmetic(const Matmul& product, const Visitor& visitor) {
  if constexpr (!std::is_same_v<Element, Fp8E4m3> && !std::is_same_v<Element, Fp8E5m2>) {
    if (!product.has_block_scales()) return visitor(Arithmetic<Element, false>{});
  }
  visitor(Arithmetic<Element, true>{});
}

}  // namespace tightbit::cuda
