// The encoders of formats/gguf/ on vectors, with a whole block in each lane. Values are transposed
// on the way in, and the finished words on the way out, so nothing between crosses lanes.
#pragma once

#include "cpu/simd/convert/convert.h"
#include "cpu/simd/pack.h"
#include "formats/gguf/encode.h"

namespace tightbit::cpu {

/// See gguf::OneLane.
template <class Isa>
struct Lanes {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  TB_INLINE static Ints truncate(Floats values) { return __builtin_convertvector(values, Ints); }
  TB_INLINE static Floats to_floats(Ints values) { return cpu::to_floats<Isa>(values); }
  TB_INLINE static Ints narrow_fp16(Floats values) {
    return __builtin_convertvector(Isa::narrow_fp16(values), Ints);
  }
  TB_INLINE static Floats widen_fp16(Ints bits) { return Isa::widen_fp16(Isa::unzip(bits).low); }
  TB_INLINE static Floats bounded(Floats values, float lowest, float highest) {
    return Isa::bounded(values, splat<Floats>(lowest), splat<Floats>(highest));
  }
};

/// Lane i of `out` gets the ith block of `size` values. The last of the `blocks` fills any others.
template <class Isa, class T>
void spread_blocks(const typename T::Storage* x, int size, int blocks, typename Isa::Floats* out) {
  for (int first = 0; first < size; first += Isa::kLanes) {
    typename Isa::Ints square[Isa::kLanes];
    TB_UNROLL
    for (int lane = 0; lane < Isa::kLanes; ++lane) {
      const auto* from = x + min_of(lane, blocks - 1) * size + first;
      prefetch(from, kConversionLookahead);
      square[lane] = as<typename Isa::Ints>(load_floats<Isa, T>(from));
    }
    transpose<Isa>(square);
    TB_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) store(out + first + i, square[i]);
  }
}

template <class Isa, class F, bool Searches>
void encode_gguf(const void* x, DType dtype, int64_t blocks, uint8_t* out) {
  using Uints = typename Isa::Uints;
  constexpr int kSquares = ceil_div(F::kBytes, Isa::kBytes);
  for (int64_t first = 0; first < blocks; first += Isa::kLanes) {
    const auto count = static_cast<int>(min_of<int64_t>(blocks - first, Isa::kLanes));
    gguf::Group<F, Lanes<Isa>> values[F::kGroups];
    visit_float(dtype, [&]<class T>(T) {
      spread_blocks<Isa, T>(static_cast<const typename T::Storage*>(x) + first * F::kValues,
                            F::kValues, count, reinterpret_cast<typename Isa::Floats*>(&values));
    });

    typename Isa::Ints words[kSquares][Isa::kLanes] = {};
    const auto put = [&](const gguf::Bits& place, typename Isa::Ints bits) TB_INLINE_LAMBDA {
      const auto byte = static_cast<uint32_t>(place.byte);
      words[byte / Isa::kBytes][byte / 4 % Isa::kLanes] |=
          as<typename Isa::Ints>(as<Uints>(bits) << (byte % 4 * 8 + place.shift));
    };
    gguf::encode_block<F, Lanes<Isa>, Searches>(
        values, [&](int group, const auto& encoded)
                    TB_INLINE_LAMBDA { gguf::for_each_piece(group, encoded, put); });

    TB_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      transpose<Isa>(words[square]);
      for (int lane = 0; lane < count; ++lane) {
        store_up_to(out + (first + lane) * F::kBytes + square * Isa::kBytes, words[square][lane],
                    F::kBytes - square * Isa::kBytes);
      }
    }
  }
}

}  // namespace tightbit::cpu
