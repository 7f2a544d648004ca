// Builds an instruction set's table of conversions for GGUF's blocks, at compile time.
#pragma once

#include "cpu/convert/gguf_kernels.h"
#include "cpu/simd/convert/dequantize_gguf.h"
#include "cpu/simd/convert/encode_gguf.h"

namespace tightbit::cpu {

template <class Isa, class F>
consteval GgufConversion gguf_conversion() {
  GgufConversion kernels{.encode = encode_gguf<Isa, F, !gguf::kHasPlainRule<F>>,
                         .encode_by_search = encode_gguf<Isa, F, true>};
  if constexpr (kIsReadInRuns<F>) kernels.dequantize = dequantize_gguf<Isa, F>;
  return kernels;
}

template <class Isa, class... Fs>
consteval GgufConversions make_gguf_conversions(FormatList<Fs...> /*formats*/) {
  GgufConversions table;
  ((table.formats[kFormatId<Fs>] = gguf_conversion<Isa, Fs>()), ...);
  return table;
}

}  // namespace tightbit::cpu
