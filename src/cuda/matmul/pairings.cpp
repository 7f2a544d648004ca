#include "cuda/matmul/pairings.h"

namespace tightbit::cuda {
namespace {

bool in_whole_blocks(const ScaleTable& scale) {
  return !applies_to_sums(scale) || scale.block_columns % kDepthBlock == 0;
}

bool is_direct(const Matmul& product) {
  const Operand& w = product.w;
  if (product.x.format != w.format) return false;
  if (!w.is<Int8>()) return w.is<Fp8E4m3>() || w.is<Fp8E5m2>();
  return product.has_integer_sums() ? product.k <= Matmul::kMaxInt32Depth
                                    : !product.has_zero_points();
}

/// 16-bit activations, or any that widen to those exactly.
bool takes_bytes(const Matmul& product) {
  return is_among(product.w.format, ByteFormats{}) && !product.x.is<Int4>() &&
         !product.has_integer_sums() && !product.has_x_zero_points() &&
         !product.w.zero_point.varies_along_rows();
}

/// Whether the activations' type holds each code of the weight times its block scale.
bool holds_weight(const Matmul& product) {
  const Operand& w = product.w;
  if (product.x.dtype != DType::float16)
    return w.span != Span::float32 || w.order.fragments == Fragments::none;
  if (w.span != Span::unknown) return w.span >= Span::float16;
  return !w.block_scale.present() || w.is<Nvfp4>();
}

}  // namespace

bool is_served_by(Source source, const Matmul& product) {
  // Tuned kernels index rows, and the bytes within a row, with 32 bits.
  constexpr int64_t kMaxExtent = int64_t{1} << 29;
  const Operand& x = product.x;
  const Operand& w = product.w;
  if (product.m >= kMaxExtent || product.n >= kMaxExtent || product.k >= kMaxExtent ||
      x.dtype == DType::float32) {
    return false;
  }
  if (!folds_scales(source) && !(in_whole_blocks(x.block_scale) && in_whole_blocks(w.block_scale)))
    return false;

  if (w.is_gguf() != (source == Source::planes)) return false;

  const Fragments fragments = w.order.fragments;
  switch (source) {
    case Source::direct:
      return is_direct(product);
    case Source::bytes:
      return takes_bytes(product);
    case Source::scaled_rows:
      // One matrix instruction covers 16 columns, which must share a scale.
      return !is_among(w.format, ByteFormats{}) && fragments == Fragments::none &&
             (!w.block_scale.present() || w.block_scale.block_columns % 16 == 0) &&
             holds_weight(product);
    case Source::planes:
      // A float16 scale, times any sub-scale and level, is well within bfloat16's range.
      return x.dtype != DType::float16 || w.span >= Span::float16;
    case Source::pairs:
      return (fragments == Fragments::e2m1_pairs || fragments == Fragments::uint4_pairs) &&
             holds_weight(product);
    case Source::quads:
      return fragments == Fragments::e2m1_quads && x.is<Fp8E4m3>();
  }
  return false;
}

}  // namespace tightbit::cuda
