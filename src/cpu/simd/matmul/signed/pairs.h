// The operands of Arm's `smmla`, which multiplies two tokens by two channels over two steps, in
// the time that `sdot` takes for half as many products.
//
//   tokens        [t0 s0][t0 s1][t1 s0][t1 s1]
//   weights       [c0 s0][c0 s1][c1 s0][c1 s1]
//   accumulator   [t0 c0][t0 c1][t1 c0][t1 c1]
#pragma once

#include "cpu/matmul/microkernels.h"
#include "cpu/simd/vector.h"

namespace tightbit::cpu {

/// Two steps of a panel, expanded: a vector for each pair of channels.
inline constexpr int kStepPairBytes = 2 * kLineBytes;

/// Stores two steps of a vector of channels, as two pairs of channels.
template <class Isa>
TB_INLINE void store_channel_pairs(uint8_t* to, typename Isa::Ints first,
                                   typename Isa::Ints second) {
  store(to, Isa::zip_low(first, second));
  store(to + Isa::kBytes, Isa::zip_high(first, second));
}

/// Where a channel's first two steps lie in an expanded chunk.
TB_INLINE constexpr int paired_offset(int channel) {
  return channel % kPanelChannels * 2 * kStepBytes;
}

/// The second token of a pair. An odd token out is paired with itself.
template <int Tokens>
TB_INLINE constexpr int partner_in(int pair) {
  return min_of(2 * pair + 1, Tokens - 1);
}

/// A micro-tile's steps, interleaved once for all of its strips.
template <class Isa, int Tokens, int MaxSteps>
struct TokenPairs {
  using Ints = typename Isa::Ints;
  static constexpr int kPairs = ceil_div(Tokens, 2);

  /// Reads whole vectors of each token's steps.
  TB_INLINE TokenPairs(const uint8_t* x, int token_bytes, int count) {
    for (int step = 0; step < count; step += Isa::kLanes, x += Isa::kBytes) {
      TB_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const auto first = load<Ints>(x + 2 * pair * token_bytes);
        const auto second = load<Ints>(x + partner_in<Tokens>(pair) * token_bytes);
        steps[step / 2][pair] = Isa::join_halves(first, second, 0);
        steps[step / 2 + 1][pair] = Isa::join_halves(first, second, 1);
      }
    }
  }

  /// [pair of steps][pair of tokens]
  Ints steps[MaxSteps / 2][kPairs];
};

/// Adds the products of two steps. `weights` is the strip's first pair of channels.
template <class Isa, int Pairs, int Vectors>
TB_INLINE void add_step_pair(typename Isa::Ints (&acc)[Pairs][Vectors], const uint8_t* weights,
                             const typename Isa::Ints (&tokens)[Pairs]) {
  TB_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const auto channels = load<typename Isa::Ints>(weights + v * Isa::kBytes);
    TB_UNROLL
    for (int pair = 0; pair < Pairs; ++pair)
      acc[pair][v] = Isa::mmla(acc[pair][v], tokens[pair], channels);
  }
}

}  // namespace tightbit::cpu
