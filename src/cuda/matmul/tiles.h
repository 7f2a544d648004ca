// The parts that the tuned kernels cut a product into.
#pragma once

#include "base/bits.h"

namespace tightbit::cuda {

/// Tuned kernels walk K in blocks of this many elements. Block scales, and the promotion of
/// Hopper's short FP8 sums to fp32, apply between blocks.
inline constexpr int kDepthBlock = 128;
/// Swizzled tiles start at multiples of this in shared memory.
inline constexpr int kTileAlignment = 1024;

/// The outputs that one thread block computes. It may reach past the edges of the product.
struct Tile {
  int first_token;
  int first_channel;
  int tokens;
  int channels;
};

/// Where tile number `index` of the tokens starts. The copy engine is slow to fill in rows that do
/// not exist, so the last tile overlaps the one before it. Both write the same bits there.
TB_HD int first_token_of(int index, int tile_tokens, int64_t m) {
  return min_of(index * tile_tokens, max_of(static_cast<int>(m) - tile_tokens, 0));
}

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
