// The host's side of the `mma.sync` kernel.
#pragma once

#include "cuda/matmul/sm80/params.cuh"

namespace tightbit::cuda::mma {

Params params_of(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                 std::byte* scratch, const Target& target);
Grid grid_of(const Params& params);

/// Adds up the parts of any tiles that were cut, in the order of K, and writes their outputs.
void add_parts(const Params& params, bool are_integers, const Queue& queue);

}  // namespace tightbit::cuda::mma
