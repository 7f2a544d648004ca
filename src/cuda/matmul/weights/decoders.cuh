// The decoder of each scheme that gives 16-bit operands.
#pragma once

#include "cuda/matmul/weights/gguf.cuh"
#include "cuda/matmul/weights/w16a16.cuh"
#include "cuda/matmul/weights/w4a16.cuh"
#include "cuda/matmul/weights/w4a4.cuh"
#include "cuda/matmul/weights/wna16.cuh"

namespace tightbit::cuda {

template <Scheme S, class Half, int StageK>
constexpr auto choose_decoder() {
  if constexpr (S == Scheme::wna16) {
    return std::type_identity<WNA16Decoder<Half, StageK>>{};
  } else if constexpr (S == Scheme::gguf) {
    return std::type_identity<GgufDecoder<Half, StageK>>{};
  } else if constexpr (S == Scheme::w4a16) {
    return std::type_identity<W4A16Decoder<Half, StageK>>{};
  } else if constexpr (S == Scheme::w4a4) {
    return std::type_identity<W4A4Decoder<StageK>>{};
  } else if constexpr (S == Scheme::w16a16) {
    return std::type_identity<W16A16Decoder>{};
  } else {
    return std::type_identity<
        W8A16Decoder<Half, StageK, StageK == kFragmentK && std::is_same_v<Half, BFloat16>>>{};
  }
}

/// For stages of `StageK` columns. The two schemes of 8-bit operands get one that they do not use.
template <class Traits, int StageK>
using DecoderOf =
    typename decltype(choose_decoder<Traits::kScheme, typename Traits::Element, StageK>())::type;

}  // namespace tightbit::cuda
