// From finished sums to the output.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

/// Turns one token's integer sums into floats, with the zero points taken out.
TB_INLINE void correct_sums(const Matmul& product, int64_t token, const IntegerOffset* channels,
                            float* __restrict sums) {
  const IntegerOffset offset = product.token_offset(token);
  for (int channel = 0; channel < kGroupChannels; ++channel) {
    sums[channel] = product.corrected(load<int32_t>(sums + channel), offset, channels[channel]);
  }
}

/// Follows `finish_sum`.
template <class Isa, class T>
void finish(const Matmul& product, const Epilogue& epilogue) {
  using Floats = typename Isa::Floats;
  using Storage = typename T::Storage;
  const Epilogue e = epilogue;
  const bool corrects = product.has_integer_sums() && product.has_zero_points();
  const bool converts = product.has_integer_sums() && !corrects;
  for (int t = 0; t < e.tokens; ++t) {
    const int64_t token = e.first_token + t;
    float* sums = static_cast<float*>(e.sums) + t * kGroupChannels;
    Storage* out =
        static_cast<Storage*>(product.out.data) + token * product.out.stride + e.first_channel;
    if (t + Epilogue::kRowsAhead < e.tokens) {
      const Storage* ahead = out + Epilogue::kRowsAhead * product.out.stride;
      for (int i = 0; i < kGroupChannels * int{sizeof(Storage)}; i += kLineBytes)
        prefetch(ahead, i);
    }
    const float token_factor = product.x.factor(token);
    if (corrects) correct_sums(product, token, e.offsets, sums);
    for (int c = 0; c < e.channels; c += Isa::kLanes) {
      const Floats sum =
          converts ? to_floats<Isa>(load<typename Isa::Ints>(sums + c)) : load<Floats>(sums + c);
      const Floats value =
          sum * token_factor * load<Floats>(e.factors + c) + load<Floats>(e.bias + c);
      store_up_to(out + c, narrow<Isa, T>(value), (e.channels - c) * int64_t{sizeof(Storage)});
    }
    TB_UNROLL
    for (int c = 0; c < kGroupChannels; c += Isa::kLanes) store(sums + c, Floats{});
  }
}

}  // namespace tightbit::cpu
