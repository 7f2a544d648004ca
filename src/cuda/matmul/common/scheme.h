// Which Scheme takes a pair of operands, and the types that its MMAs then work in.
#pragma once

#include "backend/backend.h"
#include "cuda/matmul/common/tile_scheduler.h"
#include "cuda/matmul/weights/stage.h"

namespace tightbit::cuda {

/// Whether the weight's block scales are part of its decoded values.
constexpr bool folds_scales(Scheme scheme) {
  return scheme != Scheme::w8a8 && scheme != Scheme::w8a16 && scheme != Scheme::w4a8;
}

constexpr int activation_bytes(Scheme scheme) {
  return scheme == Scheme::w8a8 || scheme == Scheme::w4a8 ? 1 : 2;
}

inline constexpr CodeOrder kGgufTileOrder{.panel_rows = gguf::kTileRows,
                                          .gguf_order = GgufOrder::tiles};

/// The INT4 blocks, in columns, that Scheme::w4a16 takes.
inline bool is_tuned_group(int64_t columns) {
  return columns == 32 || columns == 64 || columns % kTileK == 0;
}

/// Narrower scales, and all of INT4's and NF4's, are folded into one operand or the other before
/// the tensor cores see it.
TB_HD bool applies_to_accumulators(const ScaleTable& block_scale) {
  return block_scale.present() && block_scale.entries.coding == ScaleCoding::float32;
}

inline bool scales_accumulators(const Matmul& product) {
  const bool widens_x = !is_among(product.w.format, ByteFormats{}) &&
                        product.w.order.fragments != Fragments::w4a8_e2m1;
  return !widens_x && (applies_to_accumulators(product.w.block_scale) ||
                       applies_to_accumulators(product.x.block_scale));
}

/// Tuned kernels index rows, and the bytes within a row, with 32 bits.
inline bool has_32_bit_extents(const Matmul& product) {
  return max_of(max_of(product.m, product.n), product.k) < int64_t{1} << 29;
}

/// Whether the kernels for that scheme can multiply these operands, on Hopper.
bool scheme_accepts(Scheme scheme, const Matmul& product);
/// Whether W8A8 gains more over W8A16 than it costs to quantize float activations to E4M3.
/// Under batch invariance, the weight's size alone decides.
bool fp8_activations_pay(const Matmul& product, const Target& target);

/// Whether the kernels that expand the weight take these operands: those that no scheme takes, and
/// GGUF blocks that a scheme would have to pack first.
bool may_expand(const Matmul& product);

/// What the table's rows for one scheme have in common.
template <Scheme S>
constexpr MatmulKernel describe_scheme(const char* name, const char* purpose) {
  constexpr int kRowAlignment = 16;
  return {.name = name,
          .purpose = purpose,
          .row_alignment = kRowAlignment,
          .packs_weight_to = S == Scheme::gguf ? &kGgufTileOrder : nullptr,
          .widen_activations_to = activation_bytes(S) == 2 && S != Scheme::w4a4
                                      ? std::optional(DType::float16)
                                      : std::nullopt,
          .folds_activation_scales = folds_scales(S),
          .suits = [](const Matmul& product, const Target&) {
            return S != Scheme::gguf || product.weight_is_packed;
          }};
}

/// Calls `visitor` with the type that enters the tensor cores, once the activations are widened.
template <Scheme S, class Visitor>
void visit_element(const Matmul& product, const Visitor& visitor) {
  if constexpr (S == Scheme::w8a8) {
    visit_format(product.w.format, FormatList<Int8, Fp8E4m3, Fp8E5m2>{}, visitor);
  } else if constexpr (S == Scheme::w4a8 || S == Scheme::w4a4) {
    visitor(std::conditional_t<S == Scheme::w4a8, Fp8E4m3, BFloat16>{});
  } else if (product.x.dtype == DType::bfloat16) {
    visitor(BFloat16{});
  } else {
    visitor(Float16{});
  }
}

/// Calls `visitor` with whichever of `Sizes` equals `size`, as a type.
template <int... Sizes, class Visitor>
void visit_size(int size, const Visitor& visitor) {
  ((size == Sizes ? visitor(std::integral_constant<int, Sizes>{}) : void()), ...);
}

/// How a kernel multiplies: its scheme, the type that enters the tensor cores, and whether their
/// accumulators run through all of K, or are promoted after each K tile: scaled, and added in fp32.
template <Scheme S, class ElementType, bool Promotes>
struct MmaTraits {
  using Element = ElementType;
  static constexpr Scheme kScheme = S;
  static constexpr bool kPromotes = Promotes;
  static constexpr int kActivationBytes = activation_bytes(S);
  using MmaAccumulator = std::conditional_t<std::is_same_v<Element, Int8>, int32_t, float>;
  using Accumulator = std::conditional_t<Promotes, float, MmaAccumulator>;
};

/// Calls `visitor` with the MmaTraits that this product needs. FP8 is always promoted.
template <Scheme S, class Element, class Visitor>
void visit_traits(const Matmul& product, const Visitor& visitor) {
  if constexpr (folds_scales(S)) {
    visitor(MmaTraits<S, Element, false>{});
  } else {
    if constexpr (!std::is_same_v<Element, Fp8E4m3> && !std::is_same_v<Element, Fp8E5m2>) {
      if (!scales_accumulators(product)) return visitor(MmaTraits<S, Element, false>{});
    }
    visitor(MmaTraits<S, Element, true>{});
  }
}

}  // namespace tightbit::cuda
