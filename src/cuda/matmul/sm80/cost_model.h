// Estimates of the `mma.sync` kernel's time, from the properties of the GPU.
#pragma once

#include "cuda/matmul/sm80/config.h"

namespace tightbit::cuda::mma {

/// In bytes for each microsecond. Where it is not known, an A100's.
inline float bandwidth_of(const Target& target) {
  return target.bandwidth > 0 ? target.bandwidth : 2e6F;
}

/// In microseconds.
float estimate_time(const Variant& variant, const Matmul& product, const MatmulConfig& config,
                    const Target& target);

}  // namespace tightbit::cuda::mma
