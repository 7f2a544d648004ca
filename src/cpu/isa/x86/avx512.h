// AVX-512 with BF16 dot products and VBMI's byte permutes.
#pragma once

#include "cpu/isa/x86/avx512_vnni.h"

namespace tightbit::cpu {
namespace {

struct Avx512 : Avx512Vnni {
  static constexpr bool kHasBf16Dot = true;

  TB_INLINE static Floats dot_bf16(Floats sum, Ints a, Ints b) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
  }

  /// 128 bytes, in two registers. The top bit of an index is ignored.
  class ByteTable {
   public:
    TB_INLINE explicit ByteTable(const uint8_t* bytes)
        : first_(load<__m512i>(bytes)), second_(load<__m512i>(bytes + kBytes)) {}

    TB_INLINE Chars operator[](Chars indices) const {
      return as<Chars>(_mm512_permutex2var_epi8(first_, raw(indices), second_));
    }

   private:
    __m512i first_;
    __m512i second_;
  };

  TB_INLINE static Chars abs(Chars bytes) { return as<Chars>(_mm512_abs_epi8(raw(bytes))); }
};

}  // namespace
}  // namespace tightbit::cpu
