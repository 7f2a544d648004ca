// Guesses at the time of the decode and prefill kernels, in microseconds, by which each product
// gets its kernel and configuration.
//
// A guess is the slowest of several bounds, softened, plus what comes before and after the
// mainloop. The number of SMs and the memory's bandwidth are the device's. The other constants are
// fitted to timings of the benchmark's model shapes that are not held out.
#pragma once

#include <limits>

#include "cuda/matmul/common/scheme.h"

namespace tightbit::cuda {

/// The CTAs on the busiest SM.
int64_t ctas_per_sm(int64_t ctas, int cluster, const Target& target);

/// The time to read the weight once.
float weight_time(Scheme scheme, const Matmul& product, const Target& target);

float decode_time(Scheme scheme, const Matmul& product, const MatmulConfig& config, int cluster,
                  const Target& target);
float prefill_time(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                   const Target& target);

/// The fastest configuration so far.
struct Fastest {
  MatmulConfig config;
  float time = std::numeric_limits<float>::infinity();

  void consider(const MatmulConfig& other, float other_time) {
    if (other_time < time) *this = {other, other_time};
  }
};

}  // namespace tightbit::cuda
