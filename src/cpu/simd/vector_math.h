#pragma once

#include "cpu/simd/vector.h"
#include "numeric/fused.h"

namespace tightbit::cpu {

/// ScalarMath, in each lane.
template <class Isa>
struct VectorMath {
  using Value = typename Isa::Floats;

  TB_INLINE static Value fma(Value a, Value b, Value c) {
#ifdef __FP_FAST_FMAF
    return Isa::fma(a, b, c);
#else
    for (int i = 0; i < Isa::kLanes; ++i) c[i] = ScalarMath::fma(a[i], b[i], c[i]);
    return c;
#endif
  }
  TB_INLINE static Value least(Value a, Value b) { return min_of(a, b); }
  TB_INLINE static Value reciprocal(Value value) { return 1.0F / value; }
  TB_INLINE static Value low_bits_as_exponent(Value value) {
    return as<Value>(as<typename Isa::Uints>(value) << kFloatMantissaBits);
  }
};

}  // namespace tightbit::cpu
