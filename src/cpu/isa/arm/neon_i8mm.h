// Armv8.2 with the dot product and INT8 matrix multiplication extensions.
#pragma once

#include "cpu/isa/arm/neon_dotprod.h"

namespace tightbit::cpu {
namespace {

struct NeonI8mm : NeonDotprod {
  static constexpr bool kHasMmla = true;

  /// Each operand is two rows of eight signed bytes. Lane 2 * i + j of the sum gains the products
  /// of a's row i and b's row j.
  TB_INLINE static Ints mmla(Ints sum, Ints a, Ints b) {
    return vmmlaq_s32(sum, as<Chars>(a), as<Chars>(b));
  }

  /// The first half of `a` and then that of `b`, or their second halves.
  template <class V>
  TB_INLINE static V join_halves(V a, V b, int half) {
    return as<V>(half == 0 ? vzip1q_u64(as<Longs>(a), as<Longs>(b))
                           : vzip2q_u64(as<Longs>(a), as<Longs>(b)));
  }
};

}  // namespace
}  // namespace tightbit::cpu
