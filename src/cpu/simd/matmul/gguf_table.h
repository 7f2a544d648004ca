// Builds an instruction set's kernels for GGUF's blocks, at compile time.
#pragma once

#include "cpu/simd/matmul/gguf_outliers.h"

namespace tightbit::cpu {

template <class SubBlock, int Tokens>
consteval Microkernels<GgufMicroTile> gguf_microkernels() {
  Microkernels<GgufMicroTile> kernels;
  if constexpr (Tokens > 1) kernels = gguf_microkernels<SubBlock, Tokens - 1>();
  kernels.max_tokens = Tokens;
  kernels.by_tokens[Tokens - 1] = gguf_microkernel<SubBlock, Tokens>;
  return kernels;
}

template <class Dot, class F>
consteval GgufKernels gguf_kernels() {
  using Isa = typename Dot::Isa;
  using Rules = GgufRules<Dot, F>;
  using Traits = typename Rules::Expanded;
  // A slice's accumulators and a segment's each take a register, unless the weights are complete.
  constexpr int kTokens =
      Rules::kIsFp32 || (Isa::kRegisters >= 32 && !Dot::kIsShort) ? kMaxTileTokens : 4;
  constexpr int kDirectTokens = 2;
  GgufKernels kernels{.token_bytes = Traits::kTokenBytes,
                      .expanded_panel_bytes = Traits::kExpandedPanelBytes,
                      .sub_block_offsets =
                          gguf::kHasOffset<F> && !Rules::kIsFp32 ? kSubBlockColumns / F::kGroup : 0,
                      .folds = Rules::kIsFp32,
                      .prepare = prepare_token<Dot, F>,
                      .direct = gguf_microkernels<DirectSubBlock<Dot, F>, kDirectTokens>(),
                      .expand = expand_gguf<Dot, F>,
                      .expanded = gguf_microkernels<ExpandedSubBlock<Traits>, kTokens>()};
  if constexpr (kHasFastBytes<Isa> && Dot::kIsUnsigned)
    kernels.add_outlier = add_gguf_outlier<Dot, F>;
  return kernels;
}

/// Without byte dot products, only levels of up to six bits can be summed in 16 bits.
template <class Isa, class F>
using IntegerDot = std::conditional_t<
    Isa::kHasByteDot, ByteDot<Isa>,
    std::conditional_t<(F::Code::kMax - F::Code::kMin < 64), PairDot<Isa>, WordDot<Isa>>>;

template <class Isa, class... Fs>
consteval GgufArithmetic integer_gguf_kernels(FormatList<Fs...> /*formats*/) {
  GgufArithmetic table;
  ((table.formats[kFormatId<Fs>] = gguf_kernels<IntegerDot<Isa, Fs>, Fs>()), ...);
  return table;
}

template <class Dot, class... Fs>
consteval GgufArithmetic float_gguf_kernels(FormatList<Fs...> /*formats*/) {
  GgufArithmetic table;
  ((table.formats[kFormatId<Fs>] = gguf_kernels<Dot, Fs>()), ...);
  return table;
}

}  // namespace tightbit::cpu
