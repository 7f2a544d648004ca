// The decoder of each source that gives 16-bit operands.
#pragma once

#include "cuda/weights/pairs.cuh"
#include "cuda/weights/scaled_rows.cuh"

namespace tightbit::cuda {

/// For stages of `Depth` columns.
template <class Math, int Depth>
using DecoderOf =
    std::conditional_t<Math::kSource == Source::pairs, PairDecoder<typename Math::Element, Depth>,
                       std::conditional_t<Math::kSource == Source::scaled_rows,
                                          ScaledRowDecoder<typename Math::Element, Depth>,
                                          ByteDecoder<typename Math::Element, Depth>>>;

}  // namespace tightbit::cuda
