// Operations on one float32.
#pragma once

#include "cuda/ptx/control.cuh"

namespace tightbit::cuda::ptx {

/// The larger of `largest` and the magnitude of `value`. NaN wins, and is then positive.
TB_DEVICE float max_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}

/// Correctly rounded, where both the value and its reciprocal are normal numbers. These are the
/// steps of `rcp.rn`, less its test for the other cases.
TB_DEVICE float reciprocal_of_normal(float value) {
  float estimate = 0.0F;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
  return fmaf(estimate, fmaf(-value, estimate, 1.0F), estimate);
}

}  // namespace tightbit::cuda::ptx
