// The decoder of each source that gives 16-bit operands.
#pragma once

#include <tuple>

#include "cuda/weights/pairs.cuh"
#include "cuda/weights/planes.cuh"
#include "cuda/weights/scaled_rows.cuh"

namespace tightbit::cuda {

/// In the order of Source. The two that have no such decoder get one that they do not use.
template <class Half, int Depth>
using Decoders =
    std::tuple<ByteDecoder<Half, Depth>, ByteDecoder<Half, Depth>, ScaledRowDecoder<Half, Depth>,
               PlaneDecoder<Half, Depth>, PairDecoder<Half, Depth>, ByteDecoder<Half, Depth>>;

/// For stages of `Depth` columns.
template <class Math, int Depth>
using DecoderOf =
    std::tuple_element_t<static_cast<int>(Math::kSource), Decoders<typename Math::Element, Depth>>;

}  // namespace tightbit::cuda
