// AVX-512 with BF16 dot products and VBMI's byte permutes.
#pragma once

#include "cpu/isa/avx512_base.h"

namespace tightbit::cpu {

struct Avx512Bf16Base : Avx512Base {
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

  /// After `order_for_zip`, `zip_bytes` makes words of each lane's first or second pair of bytes.
  TB_INLINE static Chars order_for_zip(Ints runs) {
    const __m512i order = _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100);
    return as<Chars>(_mm512_shuffle_epi8(raw(runs), order));
  }
  TB_INLINE static Ints zip_bytes(Chars low, Chars high, int pair) {
    return as<Ints>(pair == 0 ? _mm512_unpacklo_epi8(raw(low), raw(high))
                              : _mm512_unpackhi_epi8(raw(low), raw(high)));
  }
};

}  // namespace tightbit::cpu
