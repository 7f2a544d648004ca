// Armv8.2 with the dot product extension.
#pragma once

#include "cpu/isa/arm/neon.h"

namespace tightbit::cpu {
namespace {

struct NeonDotprod : Neon {
  static constexpr bool kHasSignedDot = true;

  /// Adds the products of each lane of `a` with one lane of `b`. All the bytes are signed.
  TB_INLINE static Ints dot_by_lane(Ints sum, Ints a, Ints b, int lane) {
    switch (lane) {
      case 0:
        return vdotq_laneq_s32(sum, as<Chars>(a), as<Chars>(b), 0);
      case 1:
        return vdotq_laneq_s32(sum, as<Chars>(a), as<Chars>(b), 1);
      case 2:
        return vdotq_laneq_s32(sum, as<Chars>(a), as<Chars>(b), 2);
      default:
        return vdotq_laneq_s32(sum, as<Chars>(a), as<Chars>(b), 3);
    }
  }
};

}  // namespace
}  // namespace tightbit::cpu
