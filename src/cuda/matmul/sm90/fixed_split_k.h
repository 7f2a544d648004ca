// Batch invariance on Hopper. The tensor cores give an output the same bits in a tile of any shape,
// with the operands in either order, and on `mma.sync` as on `wgmma`. So all that must not depend
// on M is where K is cut. Each weight gets one split-K, with no sliced-K and no stream-K: the
// decode kernel runs its splits side by side, and the prefill kernel one after the other.
#pragma once

#include <optional>

#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda {

/// Empty if K may be cut anywhere.
using FixedSplitK = std::optional<int>;

/// It is set under batch invariance, unless the sums are integers.
FixedSplitK fixed_split_k(Scheme scheme, const Matmul& product, const Target& target);

}  // namespace tightbit::cuda
