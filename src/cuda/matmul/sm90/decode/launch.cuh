// The host's side of the decode kernel: its parameters, and its rows in the table.
#pragma once

#include <bit>

#include "cuda/kernels.h"
#include "cuda/matmul/sm90/decode/kernel.cuh"

namespace tightbit::cuda::decode {

/// How far a CTA's shared memory can grow, with as many still fitting on an SM.
constexpr int shared_slack(int bytes) {
  constexpr int kReserved = 1024;
  constexpr int kOfProcessor = kSm90SharedBytes + kReserved;
  constexpr int kMostResidents = 4;
  const int residents = clamped(kOfProcessor / (bytes + kReserved), 1, kMostResidents);
  return kOfProcessor / residents - kReserved - bytes;
}

template <class Traits, int Tokens, bool FusesQuant>
void launch_tiles(const Matmul& product, MatmulConfig config, const Queue& queue) {
  const int channels = config.channels;
  const int k_slices = k_slices_of(config);
  int stage = stage_bytes(config, Traits::kScheme, product);
  const bool scaled = scales_accumulators(product);
  const auto control_bytes = [&] {
    const int scales = scaled ? config.stages * (channels + Tokens) : 0;
    return static_cast<int>(sizeof(Control<Traits::kScheme, Tokens>) + scales * sizeof(float));
  };
  QuantizerLayout quantizer;
  if constexpr (FusesQuant) {
    // The activations take their room from the pipeline only where there is no other.
    quantizer = quantizer_layout(product, config, queue.target);
    const int ring = config.stages * stage;
    const int room = ring + shared_slack(ring + control_bytes()) - quantizer.bytes;
    stage -= Tokens * kRowBytes;
    config.stages =
        k_slices * clamped(room / stage / k_slices, kMinStagesPerSlice, config.stages / k_slices);
  }
  const int pipeline_bytes =
      max_of(config.stages * stage, k_slices * AccumulatorTile<float>::bytes(Tokens, channels));
  const auto x_rows = static_cast<int>(min_of<int64_t>(Tokens, product.m));
  const Params params{
      .w = {product.w, product.n, product.k, channels, kTileK},
      .x = FusesQuant ? CUtensorMap{}
                      : tensor_map(product.x, product.m, product.k, {x_rows, kRowBytes}),
      .x_bytes = x_rows * kRowBytes,
      .config = config,
      .scheduler = {product, config, {.shifts_last_tile = true}},
      .row_warp_bits = std::countr_zero(static_cast<unsigned>(channels / kWarpRows)),
      .k_slices = k_slices,
      .inverse_k_slices = ceil_div(1 << kInverseBits, k_slices),
      .stage_bytes = stage,
      .pipeline_bytes = pipeline_bytes,
      .scaled = scaled,
      .encoder = {FusesQuant ? product.x.format : kFormatId<Int8>, queue.target},
      .quantizer_offset = pipeline_bytes + control_bytes(),
      .quantizer = quantizer,
      .product = product,
  };
  const Grid grid{
      .blocks = params.scheduler.ctas(),
      .threads = config.warpgroups * kWarpgroupThreads + kProducerThreads,
      .shared_bytes = params.quantizer_offset + quantizer.bytes,
      .cluster = config.split_k * quantizer.cluster_tiles,
  };
  launch<hopper_decode<Traits, Tokens, FusesQuant>>(grid, params, queue);
}

template <class Traits>
void launch_decode(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  visit_size<8, 16, 32, 64, kMaxTokens>(config.tokens, [&](auto tokens) {
    if constexpr (Traits::kActivationBytes == 1 && tokens.value <= kMaxQuantizedTokens) {
      if (product.quantization.is_pending)
        return launch_tiles<Traits, tokens.value, true>(product, config, queue);
    }
    if constexpr (Traits::kScheme == Scheme::w8a16 && tokens.value == kMaxTokens) {
      using Unscaled = MmaTraits<Scheme::w8a16, typename Traits::Element, false>;
      launch_tiles<Unscaled, kMaxTokens, false>(product, config, queue);
    } else {
      launch_tiles<Traits, tokens.value, false>(product, config, queue);
    }
  });
}

/// The table's row for one scheme.
template <Scheme S>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_scheme<S>(name, purpose);
  kernel.needs = sm90_needs(S);
  kernel.accepts = [](const Matmul& product, const Target&) { return scheme_accepts(S, product); };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return choose(S, product, target);
  };
  kernel.candidates = [](const Matmul& product, const Target& target) {
    return candidates(S, product, target);
  };
  if constexpr (activation_bytes(S) == 1) {
    kernel.quantizes_activations = [](const Matmul& product, const MatmulConfig& config,
                                      const Target& target) {
      return quantizes_activations(S, product, config, target);
    };
  }
  kernel.launch = [](const Matmul& product, const MatmulConfig& config, std::byte*,
                     const Queue& queue) {
    visit_element<S>(product, [&]<class Element>(Element) {
      // Promotion costs little at these sizes, so unscaled 8-bit codes go without it only if exact.
      if constexpr (std::is_same_v<Element, Int8>) {
        if (product.has_integer_sums())
          return launch_decode<MmaTraits<S, Int8, false>>(product, config, queue);
      }
      launch_decode<MmaTraits<S, Element, !folds_scales(S)>>(product, config, queue);
    });
  };
  return kernel;
}

}  // namespace tightbit::cuda::decode
