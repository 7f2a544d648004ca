// Which pairs of operands the tensor cores take, and by which arithmetic.
#pragma once

#include "backend/backend.h"
#include "cuda/matmul/tiles.h"
#include "cuda/weights/stage.h"

namespace tightbit::cuda {

/// Whether the weight's block scales are part of its decoded values.
constexpr bool folds_scales(Source source) {
  return source == Source::scaled_rows || source == Source::pairs || source == Source::planes;
}

constexpr int activation_bytes(Source source) {
  return source == Source::direct || source == Source::quads ? 1 : 2;
}

inline constexpr CodeOrder kUnitOrder{.panel_rows = gguf::kUnitRows, .planes = Planes::units};

/// Up to here, a SmallDivisor finds the group of any stage.
inline constexpr int kLongestGroup = 1 << 14;

/// The INT4 blocks, in columns, that Source::pairs takes.
inline bool is_tuned_group(int64_t columns) {
  return columns == 32 || columns == 64 || (columns % kDepthBlock == 0 && columns <= kLongestGroup);
}

/// Narrower scales, and all of INT4's, are folded into one operand or the other before the tensor
/// cores see it.
TB_HD bool applies_to_sums(const ScaleTable& block_scale) {
  return block_scale.present() && block_scale.entries.coding == ScaleCoding::float32;
}

inline bool scales_partial_sums(const Matmul& product) {
  const bool widens_x = !is_among(product.w.format, ByteFormats{}) &&
                        product.w.order.fragments != Fragments::e2m1_quads;
  return !widens_x &&
         (applies_to_sums(product.w.block_scale) || applies_to_sums(product.x.block_scale));
}

/// Whether the kernels for that source can multiply these operands, on Hopper.
bool is_served_by(Source source, const Matmul& product);

/// What the table's rows for one source have in common.
template <Source From>
constexpr MatmulKernel describe_source(const char* name, const char* purpose) {
  constexpr int kRowAlignment = 16;
  return {.name = name,
          .purpose = purpose,
          .row_alignment = kRowAlignment,
          .packs_weight_to = From == Source::planes ? &kUnitOrder : nullptr,
          .widen_activations_to =
              activation_bytes(From) == 2 ? std::optional(DType::float16) : std::nullopt,
          .folds_activation_scales = folds_scales(From)};
}

/// Calls `visitor` with the type that enters the tensor cores, once the activations are widened.
template <Source From, class Visitor>
void visit_element(const Matmul& product, const Visitor& visitor) {
  if constexpr (From == Source::direct) {
    visit_format(product.w.format, FormatList<Int8, Fp8E4m3, Fp8E5m2>{}, visitor);
  } else if constexpr (From == Source::quads) {
    visitor(Fp8E4m3{});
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

/// How a kernel multiplies: where the weight comes from, the type that enters the tensor cores, and
/// whether their sums run the whole length of K, or are scaled and added to fp32 totals after each
/// depth block.
template <Source From, class ElementType, bool InBlocks>
struct Arithmetic {
  using Element = ElementType;
  static constexpr Source kSource = From;
  static constexpr bool kInBlocks = InBlocks;
  static constexpr int kActivationBytes = activation_bytes(From);
  using Partial = std::conditional_t<std::is_same_v<Element, Int8>, int32_t, float>;
  using Total = std::conditional_t<InBlocks, float, Partial>;
};

/// Calls `visitor` with the Arithmetic that this product needs. FP8 sums always go in blocks.
template <Source From, class Element, class Visitor>
void visit_arithmetic(const Matmul& product, const Visitor& visitor) {
  if constexpr (folds_scales(From)) {
    visitor(Arithmetic<From, Element, false>{});
  } else {
    if constexpr (!std::is_same_v<Element, Fp8E4m3> && !std::is_same_v<Element, Fp8E5m2>) {
      if (!scales_partial_sums(product)) return visitor(Arithmetic<From, Element, false>{});
    }
    visitor(Arithmetic<From, Element, true>{});
  }
}

}  // namespace tightbit::cuda
