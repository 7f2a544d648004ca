// The host's side of the decode kernel: its parameters, and its rows in the table.
#pragma once

#include <bit>

#include "cuda/hopper/decode.cuh"
#include "cuda/kernels.h"

namespace tightbit::cuda::decode {

/// How far a thread block's shared memory can grow, with as many still fitting on a multiprocessor.
constexpr int shared_slack(int bytes) {
  constexpr int kReserved = 1024;
  constexpr int kOfProcessor = kHopperSharedBytes + kReserved;
  constexpr int kMostResidents = 4;
  const int residents = clamped(kOfProcessor / (bytes + kReserved), 1, kMostResidents);
  return kOfProcessor / residents - kReserved - bytes;
}

template <class Math, int Tokens, bool Rounds>
void launch_tiles(const Matmul& product, MatmulConfig config, const Queue& queue) {
  const int channels = config.channels;
  const int turns = turns_of(config);
  int stage = stage_bytes(config, Math::kSource, product);
  const bool scaled = scales_partial_sums(product);
  const auto control_bytes = [&] {
    const int scales = scaled ? config.stages * (channels + Tokens) : 0;
    return static_cast<int>(sizeof(Control<Math::kSource, Tokens>) + scales * sizeof(float));
  };
  RoundedLayout rounded;
  if constexpr (Rounds) {
    // The activations take their room from the ring only where there is no other.
    rounded = rounded_layout(product, config, queue.target);
    const int ring = config.stages * stage;
    const int room = ring + shared_slack(ring + control_bytes()) - rounded.bytes;
    stage -= Tokens * kRowBytes;
    config.stages = turns * clamped(room / stage / turns, kMinStagesPerTurn, config.stages / turns);
  }
  const int ring_bytes =
      max_of(config.stages * stage, turns * SumTile<float>::bytes(Tokens, channels));
  const auto x_rows = static_cast<int>(min_of<int64_t>(Tokens, product.m));
  const Params params{
      .w = {product.w, product.n, product.k, channels, kDepthBlock},
      .x =
          Rounds ? CUtensorMap{} : tensor_map(product.x, product.m, product.k, {x_rows, kRowBytes}),
      .x_bytes = x_rows * kRowBytes,
      .config = config,
      .token_tiles = static_cast<int>(ceil_div(product.m, Tokens)),
      .row_warp_bits = std::countr_zero(static_cast<unsigned>(channels / kWarpRows)),
      .turns = turns,
      .inverse_turns = ceil_div(1 << kInverseBits, turns),
      .inverse_splits = ceil_div(1 << kInverseBits, config.splits),
      .stage_bytes = stage,
      .ring_bytes = ring_bytes,
      .scaled = scaled,
      .encoder = {Rounds ? product.x.format : kFormatId<Int8>, queue.target},
      .rounded_offset = ring_bytes + control_bytes(),
      .rounded = rounded,
      .product = product,
  };
  const Grid grid{
      .blocks = thread_blocks(product, config),
      .threads = config.groups * kGroupThreads + kFetchingThreads,
      .shared_bytes = params.rounded_offset + rounded.bytes,
      .cluster = config.splits * rounded.peers,
  };
  launch<hopper_decode<Math, Tokens, Rounds>>(grid, params, queue);
}

template <class Math>
void launch_decode(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  visit_size<8, 16, 32, 64, kMaxTokens>(config.tokens, [&](auto tokens) {
    if constexpr (Math::kActivationBytes == 1 && tokens.value <= kMaxRoundedTokens) {
      if (product.rounding.is_pending)
        return launch_tiles<Math, tokens.value, true>(product, config, queue);
    }
    if constexpr (Math::kSource == Source::bytes && tokens.value == kMaxTokens) {
      using Unscaled = Arithmetic<Source::bytes, typename Math::Element, false>;
      launch_tiles<Unscaled, kMaxTokens, false>(product, config, queue);
    } else {
      launch_tiles<Math, tokens.value, false>(product, config, queue);
    }
  });
}

/// The table's row for one source.
template <Source From>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_source<From>(name, purpose);
  kernel.accepts = [](const Matmul& product, const Target& target) {
    return target.level == kHopper && is_served_by(From, product);
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return choose(From, product, target);
  };
  kernel.candidates = [](const Matmul& product, const Target& target) {
    return candidates(From, product, target);
  };
  if constexpr (activation_bytes(From) == 1) {
    kernel.rounds_activations = [](const Matmul& product, const MatmulConfig& config,
                                   const Target& target) {
      return rounds_activations(From, product, config, target);
    };
  }
  kernel.launch = [](const Matmul& product, const MatmulConfig& config, std::byte*,
                     const Queue& queue) {
    visit_element<From>(product, [&]<class Element>(Element) {
      // Promotion costs little at these sizes, so unscaled 8-bit codes go without it only if exact.
      if constexpr (std::is_same_v<Element, Int8>) {
        if (product.has_integer_sums())
          return launch_decode<Arithmetic<From, Int8, false>>(product, config, queue);
      }
      launch_decode<Arithmetic<From, Element, !folds_scales(From)>>(product, config, queue);
    });
  };
  return kernel;
}

}  // namespace tightbit::cuda::decode
