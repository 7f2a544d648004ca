// The decoder of each source that gives 16-bit operands.
#pragma once

#include "cuda/weights/pairs.cuh"
#include "cuda/weights/planes.cuh"
#include "cuda/weights/scaled_rows.cuh"

namespace tightbit::cuda {

template <Source From, class Half, int Depth>
constexpr auto choose_decoder() {
  if constexpr (From == Source::scaled_rows) {
    return std::type_identity<ScaledRowDecoder<Half, Depth>>{};
  } else if constexpr (From == Source::planes) {
    return std::type_identity<PlaneDecoder<Half, Depth>>{};
  } else if constexpr (From == Source::pairs) {
    return std::type_identity<PairDecoder<Half, Depth>>{};
  } else {
    return std::type_identity<ByteDecoder<Half, Depth>>{};
  }
}

/// For stages of `Depth` columns. The two sources of 8-bit operands get one that they do not use.
template <class Math, int Depth>
using DecoderOf =
    typename decltype(choose_decoder<Math::kSource, typename Math::Element, Depth>())::type;

}  // namespace tightbit::cuda
