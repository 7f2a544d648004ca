// The host's side of the decode kernel: its parameters, and its rows in the table.
#pragma once

#include <bit>

#include "cuda/kernels.h"
#include "cuda/matmul/sm90/decode/kernel.cuh"

namespace tightbit::cuda::decode {

/// How far a CTA's shared memory can grow, with as many still fitting on an SM.
constexpr int shared_slack(int bytes) {
  constexpr int kOfProcessor = kSm90SharedBytes + kReservedBytes;
  constexpr int kMostResidents = 4;
  const int residents = clamped(kOfProcessor / (bytes + kReservedBytes), 1, kMostResidents);
  return kOfProcessor / residents - kReservedBytes - bytes;
}

template <class Traits, int Tokens, bool FusesQuant, bool IsGrouped>
void launch_tiles(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  const int channels = config.channels;
  const int k_slices = k_slices_of(config);
  Pipelines pipelines = pipelines_of(config, Traits::kScheme, product);
  const bool scaled = scales_accumulators(product);
  const auto control_bytes = [&] {
    const int scales = scaled ? pipelines.x.stages * (channels + Tokens) : 0;
    return static_cast<int>(sizeof(Control<Traits::kScheme, Tokens>) + scales * sizeof(float));
  };
  QuantizerLayout quantizer;
  if constexpr (FusesQuant) {
    // The activations take their room from the weight's pipeline only where there is no other.
    quantizer = quantizer_layout(product, config, queue.target);
    const int room =
        pipelines.bytes() + shared_slack(pipelines.bytes() + control_bytes()) - quantizer.bytes;
    pipelines.w.stages = k_slices * clamped(room / pipelines.w.stage_bytes / k_slices,
                                            kMinStagesPerSlice, config.stages / k_slices);
    pipelines.x = {.stages = pipelines.w.stages};
  }
  const int pipeline_bytes =
      max_of(pipelines.bytes(), k_slices * AccumulatorTile<float>::bytes(config.tokens, channels));
  const Groups& groups = product.groups;
  const auto x_rows =
      static_cast<int>(min_of<int64_t>(config.tokens, groups.unsorted.pairs > 0 ? 1 : product.m));
  const Params params{
      .w = {Traits::kScheme,
            product.w,
            product.n,
            product.k,
            channels,
            kTileK,
            {groups.count, groups.weight_bytes}},
      .x = FusesQuant ? CUtensorMap{}
                      : tensor_map(product.x, product.m, product.k, {x_rows, kRowBytes}),
      .x_bytes = FusesQuant ? 0 : Traits::kActivationBytes * x_rows * kRowBytes,
      .config = config,
      .scheduler = IsGrouped ? schedule_groups(product, config)
                             : TileScheduler(product, config, {.shifts_last_tile = true}),
      .row_warp_bits = std::countr_zero(static_cast<unsigned>(channels / kWarpRows)),
      .k_slices = k_slices,
      .inverse_k_slices = ceil_div(1 << kInverseBits, k_slices),
      .pipelines = pipelines,
      .pipeline_bytes = pipeline_bytes,
      .scaled = scaled,
      .encoder = {FusesQuant ? product.x.format : kFormatId<Int8>, queue.target},
      .tail_offset = pipeline_bytes + control_bytes(),
      .quantizer = quantizer,
      .product = product,
  };
  const Grid grid{
      .blocks = params.scheduler.ctas(),
      .threads = config.warpgroups * kWarpgroupThreads + kProducerThreads,
      .shared_bytes =
          params.tail_offset + (IsGrouped ? int{sizeof(GroupStorage)} : quantizer.bytes),
      .cluster = config.split_k * (IsGrouped ? gated_tiles(groups) : quantizer.cluster_tiles),
  };
  if constexpr (IsGrouped) {
    launch<hopper_grouped<Traits, Tokens>>(grid, params, queue);
  } else {
    launch<hopper_decode<Traits, Tokens, FusesQuant>>(grid, params, queue);
  }
}

template <class Traits, bool IsGrouped>
void launch_capacity(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  const auto capacity = static_cast<int>(std::bit_ceil(static_cast<unsigned>(config.tokens)));
  visit_size<8, 16, 32, 64, kMaxTokens>(capacity, [&](auto tokens) {
    constexpr Scheme kScheme = Traits::kScheme;
    if constexpr (!IsGrouped && Traits::kActivationBytes == 1 &&
                  tokens.value <= kMaxQuantizedTokens) {
      if (product.quantization.is_pending)
        return launch_tiles<Traits, tokens.value, true, false>(product, config, queue);
    }
    constexpr int kTokens = has_any_width(kScheme) && !uses_mma_sync<Traits>(8)
                                ? max_of(tokens.value, 16)
                                : tokens.value;
    if constexpr (kScheme != Scheme::w8a16 || !Traits::kPromotes || kTokens < kMaxTokens)
      launch_tiles<Traits, kTokens, false, IsGrouped>(product, config, queue);
  });
}

template <Scheme S, bool IsGrouped>
void launch_decode(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                   const Queue& queue) {
  visit_element<S>(product, [&]<class Element>(Element) {
    visit_traits<S, Element>(product, [&]<class Traits>(Traits) {
      launch_capacity<Traits, IsGrouped>(product, config, queue);
    });
  });
}

/// The table's row for one scheme.
template <Scheme S>
constexpr MatmulKernel describe(const char* name, const char* purpose) {
  MatmulKernel kernel = describe_scheme<S>(name, purpose);
  kernel.needs = sm90_needs(S);
  kernel.accepts = [](const Matmul& product, const Target&) { return scheme_accepts(S, product); };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return fastest(S, product, target).config;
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
  kernel.launch = launch_decode<S, false>;
  return kernel;
}

template <Scheme S>
constexpr MatmulKernel describe_grouped(const char* name) {
  MatmulKernel kernel = describe_scheme<S>(name, "the decode kernel, for each group's tokens");
  kernel.needs = sm90_needs(S);
  kernel.accepts = [](const Matmul& product, const Target&) {
    return !product.is_empty() && scheme_accepts(S, product);
  };
  kernel.choose = [](const Matmul& product, const Target& target) {
    return fastest_grouped(S, product, target);
  };
  kernel.can_activate = can_activate;
  kernel.launch = launch_decode<S, true>;
  return kernel;
}

}  // namespace tightbit::cuda::decode
