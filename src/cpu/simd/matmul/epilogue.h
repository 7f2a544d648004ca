// From final accumulators to the output.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

/// Turns one token's integer accumulators into floats, with the zero points taken out.
TB_INLINE void correct_accumulators(const Matmul& product, int64_t token,
                                    const IntegerOffset* channels, float* __restrict acc) {
  const IntegerOffset offset = product.token_offset(token);
  for (int channel = 0; channel < kGroupChannels; ++channel) {
    acc[channel] = product.corrected(load<int32_t>(acc + channel), offset, channels[channel]);
  }
}

/// Follows `apply_epilogue`. `Count` is the number of channels, or 0 for the fewer of a last group.
template <class Isa, class T, bool Converts, int Count>
TB_INLINE void finish_tokens(const Matmul& product, const Epilogue e) {
  using Floats = typename Isa::Floats;
  using Storage = typename T::Storage;
  constexpr int64_t kSize = sizeof(Storage);
  const int channels = Count > 0 ? Count : e.channels;
  const int64_t stride = product.out.stride;
  Storage* out = static_cast<Storage*>(product.out.data) + e.first_token * stride + e.first_channel;
  auto* acc = static_cast<float*>(e.acc);
  for (int t = 0; t < e.tokens; ++t, acc += kGroupChannels) {
    if (t + Epilogue::kRowsAhead < e.tokens) {
      for (int i = 0; i < kGroupChannels * kSize; i += kLineBytes)
        prefetch(out + (t + Epilogue::kRowsAhead) * stride, i);
    }
    const float token_factor = product.x.factor(e.first_token + t);
    TB_UNROLL
    for (int c = 0; c < kGroupChannels; c += Isa::kLanes) {
      const Floats sum =
          Converts ? to_floats<Isa>(load<typename Isa::Ints>(acc + c)) : load<Floats>(acc + c);
      store(acc + c, Floats{});
      if (c >= channels) continue;
      const Floats value =
          sum * token_factor * load<Floats>(e.factors + c) + load<Floats>(e.bias + c);
      store_up_to(out + t * stride + c, narrow<Isa, T>(value), (channels - c) * kSize);
    }
  }
}

template <class Isa, class T>
void finish(const Matmul& product, const Epilogue& e) {
  const bool corrects = product.has_integer_sums() && product.has_zero_points();
  for (int t = 0; corrects && t < e.tokens; ++t) {
    correct_accumulators(product, e.first_token + t, e.offsets,
                         static_cast<float*>(e.acc) + t * kGroupChannels);
  }
  const auto finish_as = [&]<bool Converts>() TB_INLINE_LAMBDA {
    if (e.channels == kGroupChannels)
      return finish_tokens<Isa, T, Converts, kGroupChannels>(product, e);
    finish_tokens<Isa, T, Converts, 0>(product, e);
  };
  if (product.has_integer_sums() && !corrects) return finish_as.template operator()<true>();
  finish_as.template operator()<false>();
}

}  // namespace tightbit::cpu
