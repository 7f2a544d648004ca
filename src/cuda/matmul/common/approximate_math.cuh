// The activations on the special function units, for an epilogue.
#pragma once

#include "cuda/ptx/schedule.cuh"
#include "numeric/activation.h"

namespace tightbit {

/// The special function units are good for about 2^-17, and only 16-bit results come from them.
struct ApproximateMath : ScalarMath {};

template <>
TB_HD float sigmoid<ApproximateMath>(float gate) {
#ifdef __CUDA_ARCH__
  return cuda::ptx::approximate_reciprocal(1.0F + cuda::ptx::approximate_exp2(gate * -1.44269504F));
#else
  return sigmoid<ScalarMath>(gate);
#endif
}

}  // namespace tightbit
