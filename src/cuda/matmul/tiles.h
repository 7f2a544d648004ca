// The parts that the tuned kernels cut a product into.
#pragma once

#include "base/bits.h"

namespace tightbit::cuda {

/// Tuned kernels walk K in blocks of this many elements. Block scales, and the promotion of
/// Hopper's short FP8 sums to fp32, apply between blocks.
inline constexpr int kDepthBlock = 128;

/// The outputs that one thread block computes. It may reach past the edges of the product.
struct Tile {
  int first_token;
  int first_channel;
  int tokens;
  int channels;
};

/// The depth blocks that one of `splits` thread blocks sums. Their counts differ by one at most.
struct DepthRange {
  int first;
  int count;

  TB_HD DepthRange(int64_t k, int split, int splits) {
    const auto blocks = static_cast<uint32_t>(ceil_div(k, kDepthBlock));
    first = static_cast<int>(blocks * split / splits);
    count = static_cast<int>(blocks * (split + 1) / splits) - first;
  }
};

}  // namespace tightbit::cuda
