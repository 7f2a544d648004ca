#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda {
namespace {

bool in_whole_blocks(const ScaleTable& scale) {
  return !applies_to_accumulators(scale) || scale.block_columns % kTileK == 0;
}

bool is_w8a8(const Matmul& product) {
  const Operand& w = product.w;
  if (product.x.format != w.format) return false;
  if (!w.is<Int8>()) return w.is<Fp8E4m3>() || w.is<Fp8E5m2>();
  return product.has_integer_sums() ? product.k <= Matmul::kMaxInt32K : !product.has_zero_points();
}

/// 16-bit activations, or any that widen to those exactly.
bool is_w8a16(const Matmul& product) {
  return is_among(product.w.format, ByteFormats{}) && !product.x.is<Int4>() &&
         !product.has_integer_sums() && !product.has_x_zero_points() &&
         !product.w.zero_point.varies_along_rows();
}

/// Whether the activations' type holds each code of the weight times its block scale.
bool holds_weight(const Matmul& product) {
  const Operand& w = product.w;
  if (product.x.dtype != DType::float16)
    return w.safe_type != SafeType::float32 || w.order.fragments == Fragments::none;
  if (w.safe_type != SafeType::unknown) return w.safe_type >= SafeType::float16;
  return !w.block_scale.present() || w.is<Nvfp4>();
}

}  // namespace

bool scheme_accepts(Scheme scheme, const Matmul& product) {
  // Tuned kernels index rows, and the bytes within a row, with 32 bits.
  constexpr int64_t kMaxExtent = int64_t{1} << 29;
  const Operand& x = product.x;
  const Operand& w = product.w;
  if (product.m >= kMaxExtent || product.n >= kMaxExtent || product.k >= kMaxExtent ||
      x.dtype == DType::float32) {
    return false;
  }
  if (!folds_scales(scheme) && !(in_whole_blocks(x.block_scale) && in_whole_blocks(w.block_scale)))
    return false;

  if (w.is_gguf() != (scheme == Scheme::gguf)) return false;

  const Fragments fragments = w.order.fragments;
  switch (scheme) {
    case Scheme::w8a8:
      return is_w8a8(product);
    case Scheme::w8a16:
      return is_w8a16(product);
    case Scheme::wna16:
      // One MMA covers 16 columns, which must share a scale.
      return is_among(w.format, WNA16Formats{}) && fragments == Fragments::none &&
             (!w.block_scale.present() || w.block_scale.block_columns % 16 == 0) &&
             holds_weight(product);
    case Scheme::gguf:
      // A float16 scale, times any sub-scale and level, is well within bfloat16's range.
      return x.dtype != DType::float16 || w.safe_type >= SafeType::float16;
    case Scheme::w4a16:
      return (fragments == Fragments::w4a16_e2m1 || fragments == Fragments::w4a16_uint4) &&
             holds_weight(product);
    case Scheme::w4a8:
      return fragments == Fragments::w4a8_e2m1 && x.is<Fp8E4m3>();
  }
  return false;
}

}  // namespace tightbit::cuda
