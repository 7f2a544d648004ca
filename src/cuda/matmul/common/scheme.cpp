#include "cuda/matmul/common/scheme.h"

#include <algorithm>
#include <array>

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
  const Operand& x = product.x;
  const Operand& w = product.w;
  if (!has_32_bit_extents(product) || x.dtype == DType::float32) return false;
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
      return fragments != Fragments::none && fragments != Fragments::w4a8_e2m1 &&
             holds_weight(product);
    case Scheme::w4a8:
      return fragments == Fragments::w4a8_e2m1 && x.is<Fp8E4m3>();
    case Scheme::w4a4:
      // The padding of swizzled scales may hold NaNs.
      return x.is<Nvfp4>() && w.is<Nvfp4>() && w.block_scale.order == TableOrder::swizzled &&
             product.k % kFragmentK == 0;
    case Scheme::w16a16:
      return !w.is_quantized();
  }
  return false;
}

bool fp8_activations_pay(const Matmul& product, const Target& target) {
  if (!product.w.is<Fp8E4m3>() || !in_whole_blocks(product.w.block_scale)) return false;
  // Fitted to timings. With few tokens the memory bounds both, and with few channels x does.
  constexpr int64_t kFreeTokens = 32;
  constexpr int64_t kFreeChannels = 512;
  constexpr double kLeastWork = 8e8;
  constexpr int64_t kLeastInvariantWeights = 11'000'000;
  const Groups& groups = product.groups;
  if (target.batch_invariant)
    return groups.count > 0 || product.n * product.k >= kLeastInvariantWeights;
  const int64_t tokens =
      groups.count > 0 ? groups.likely_rows - kFreeTokens * groups.count : product.m - kFreeTokens;
  const int64_t outputs =
      max_of<int64_t>(tokens, 0) * max_of<int64_t>(product.n - kFreeChannels, 0);
  return static_cast<double>(outputs) * static_cast<double>(product.k) > kLeastWork;
}

bool may_expand(const Matmul& product) {
  using enum Scheme;
  if (!has_32_bit_extents(product) || product.has_integer_sums()) return false;
  if (product.w.is_gguf() && !product.weight_is_packed) return true;
  return std::ranges::none_of(std::array{w8a8, w8a16, wna16, gguf, w4a16, w4a8},
                              [&](Scheme scheme) { return scheme_accepts(scheme, product); });
}

}  // namespace tightbit::cuda
