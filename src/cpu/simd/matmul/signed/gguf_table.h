// Builds the integer kernels for GGUF's blocks on signed dot products, at compile time.
#pragma once

#include <utility>

#include "cpu/simd/matmul/gguf_outliers.h"
#include "cpu/simd/matmul/signed/gguf_mmla.h"

namespace tightbit::cpu {

template <class SubBlock, int... Index>
consteval Microkernels<GgufMicroTile> gguf_sdot_microkernels(std::integer_sequence<int, Index...>) {
  return {sizeof...(Index), {gguf_sdot_microkernel<SubBlock, Index + 1>...}};
}

template <class Traits, int... Index>
consteval Microkernels<GgufMicroTile> gguf_mmla_microkernels(std::integer_sequence<int, Index...>) {
  return {sizeof...(Index), {gguf_mmla_microkernel<Traits, Index + 1>...}};
}

/// Levels that are decoded in registers stay raised, if they fit. Expanded ones are given their
/// sign once, so that their accumulators start from zero.
template <class Isa, class F>
consteval GgufKernels signed_kernels_of() {
  using Direct = SignedDot<Isa, (F::Code::kMax - F::Code::kMin <= INT8_MAX)>;
  using Signed = SignedDot<Isa, false>;
  using Traits = typename GgufRules<Signed, F>::Expanded;
  // A slice's accumulators and the chunk's each take a register, and so do four steps of a token.
  constexpr int kSdotTokens = 4;
  GgufKernels kernels{.token_bytes = Traits::kTokenBytes,
                      .expanded_panel_bytes = Traits::kExpandedPanelBytes,
                      .sub_block_offsets = gguf::kHasOffset<F> ? kSubBlockColumns / F::kGroup : 0,
                      .prepare = prepare_token<Direct, F>,
                      .direct = gguf_sdot_microkernels<DirectSubBlock<Direct, F>>(
                          std::make_integer_sequence<int, kLimbs>{}),
                      .add_outlier = add_gguf_outlier<Direct, F>};
  if constexpr (Isa::kHasMmla) {
    kernels.expand = expand_gguf_to_pairs<Isa, F>;
    kernels.expanded =
        gguf_mmla_microkernels<Traits>(std::make_integer_sequence<int, kMaxTileTokens>{});
  } else {
    kernels.expand = expand_gguf<Signed, F>;
    kernels.expanded = gguf_sdot_microkernels<ExpandedSubBlock<Traits>>(
        std::make_integer_sequence<int, kSdotTokens>{});
  }
  return kernels;
}

template <class Isa, class... Fs>
consteval GgufArithmetic signed_gguf_kernels(FormatList<Fs...> /*formats*/) {
  GgufArithmetic table;
  ((table.formats[kFormatId<Fs>] = signed_kernels_of<Isa, Fs>()), ...);
  return table;
}

}  // namespace tightbit::cpu
