// Builds an instruction set's kernels for GGUF's blocks, at compile time.
#pragma once

#include "cpu/simd/block_strays.h"

namespace tightbit::cpu {

template <class Slab, int Tokens>
consteval BlockTileKernels block_tiles() {
  BlockTileKernels kernels;
  if constexpr (Tokens > 1) kernels = block_tiles<Slab, Tokens - 1>();
  kernels.max_tokens = Tokens;
  kernels.by_tokens[Tokens - 1] = multiply_blocks<Slab, Tokens>;
  return kernels;
}

template <class Dot, class F>
consteval BlockKernels block_kernels() {
  using Isa = typename Dot::Isa;
  using Rules = BlockRules<Dot, F>;
  using Sums = typename Rules::Expanded;
  // A span's sums and a segment's each take a register, unless the weights are complete.
  constexpr int kTokens = Rules::kIsFp32 || Isa::kRegisters >= 32 ? kMaxTileTokens : 4;
  constexpr int kDirectTokens = 2;
  BlockKernels kernels{
      .token_bytes = Sums::kTokenBytes,
      .expanded_panel_bytes = Sums::kExpandedPanelBytes,
      .slab_offsets = gguf::kHasOffset<F> && !Rules::kIsFp32 ? kSlabColumns / F::kGroup : 0,
      .folds = Rules::kIsFp32,
      .prepare = prepare_token<Dot, F>,
      .direct = block_tiles<DirectSlab<Dot, F>, kDirectTokens>(),
      .expand = expand_blocks<Dot, F>,
      .expanded = block_tiles<ExpandedSlab<Sums>, kTokens>()};
  if constexpr (kHasFastBytes<Isa> && Dot::kIsUnsigned) kernels.add_stray = add_block_stray<Dot, F>;
  return kernels;
}

/// Without byte dot products, only levels of up to six bits can be summed in 16 bits.
template <class Isa, class F>
using IntegerDot = std::conditional_t<
    Isa::kHasByteDot, ByteDot<Isa>,
    std::conditional_t<(F::Code::kMax - F::Code::kMin < 64), PairDot<Isa>, WordDot<Isa>>>;

/// Declare Isa in an unnamed namespace: every kernel is then private to its file.
template <class Isa, class... Fs>
consteval BlockArithmetic integer_block_kernels(FormatList<Fs...> /*formats*/) {
  BlockArithmetic table;
  ((table.formats[kFormatId<Fs>] = block_kernels<IntegerDot<Isa, Fs>, Fs>()), ...);
  return table;
}

template <class Dot, class... Fs>
consteval BlockArithmetic float_block_kernels(FormatList<Fs...> /*formats*/) {
  BlockArithmetic table;
  ((table.formats[kFormatId<Fs>] = block_kernels<Dot, Fs>()), ...);
  return table;
}

}  // namespace tightbit::cpu
