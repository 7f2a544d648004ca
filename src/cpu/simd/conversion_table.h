// Builds an instruction set's table of conversions for GGUF's blocks, at compile time.
#pragma once

#include "cpu/block_conversions.h"
#include "cpu/simd/dequantize_blocks.h"
#include "cpu/simd/encode_blocks.h"

namespace tightbit::cpu {

template <class Isa, class F>
consteval BlockConversion block_conversion() {
  BlockConversion kernels{.encode = encode_blocks<Isa, F, !gguf::kHasPlainRule<F>>,
                          .encode_by_search = encode_blocks<Isa, F, true>};
  if constexpr (kIsReadInRuns<F>) kernels.dequantize = dequantize_blocks<Isa, F>;
  return kernels;
}

/// Declare Isa in an unnamed namespace: every kernel is then private to its file.
template <class Isa, class... Fs>
consteval BlockConversions make_block_conversions(FormatList<Fs...> /*formats*/) {
  BlockConversions table;
  ((table.formats[kFormatId<Fs>] = block_conversion<Isa, Fs>()), ...);
  return table;
}

}  // namespace tightbit::cpu
