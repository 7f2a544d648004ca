// The host's side of the decode kernel: its parameters, and its rows in the table.
#pragma once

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
  const Groups& groups = product.groups;
  const int ctas = config.split_k * gated_tiles(groups);
  const bool stores_quads = can_store_quads(product.out, product.n);
  const bool is_direct = !IsGrouped && ctas * k_slices == 1 && stores_quads &&
                         !(product.has_integer_sums() && product.has_zero_points());
  const int inbox = is_direct ? 0 : inbox_bytes(config, ctas);
  constexpr int kGroupBytes = IsGrouped ? sizeof(GroupStorage) : 0;
  const int tail_bytes = kGroupBytes + quantizer.bytes;
  const bool overlays = inbox > shared_slack(pipelines.bytes() + control_bytes() + tail_bytes);
  const int control_offset = max_of(pipelines.bytes(), overlays ? inbox : 0);
  const int inbox_offset = control_offset + control_bytes();
  const int group_offset = inbox_offset + (overlays ? 0 : inbox);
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
      .scheduler = IsGrouped ? schedule_groups(product, config)
                             : TileScheduler(product, config, {.shifts_last_tile = true}),
      .config = config,
      .row_warps = FastDivisor(channels / kWarpRows),
      .k_slices = k_slices,
      .pipelines = pipelines,
      .x_bytes = FusesQuant ? 0 : Traits::kActivationBytes * x_rows * kRowBytes,
      .control_offset = control_offset,
      .group_offset = group_offset,
      .quantizer_offset = group_offset + kGroupBytes,
      .is_clustered = ctas * quantizer.cluster_tiles > 1,
      .scaled = scaled,
      .reduction = {.ctas = FastDivisor(ctas),
                    .parts = ctas * k_slices,
                    .inbox_offset = overlays ? 0 : inbox_offset,
                    .is_direct = is_direct,
                    // No CTA may exit while another may still read its amax.
                    .syncs_first = overlays || quantizer.amax_ctas > 1,
                    .stores_quads = stores_quads},
      .product = product,
      .encoder = {FusesQuant ? product.x.format : kFormatId<Int8>, queue.target},
      .quantizer = quantizer,
  };
  const Grid grid{
      .blocks = params.scheduler.ctas(),
      .threads = config.warpgroups * kWarpgroupThreads + kProducerWarps * kWarpSize,
      .shared_bytes = group_offset + tail_bytes,
      .cluster = ctas * quantizer.cluster_tiles,
  };
  if constexpr (IsGrouped) {
    launch<hopper_grouped_decode<Traits, Tokens, FusesQuant>>(grid, params, queue);
  } else {
    launch<hopper_decode<Traits, Tokens, FusesQuant>>(grid, params, queue);
  }
}

template <class Traits, bool IsGrouped>
void launch_width(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  constexpr Scheme kScheme = Traits::kScheme;
  constexpr int kWidest = IsGrouped ? kMaxGroupedTokens : max_tokens(kScheme, Traits::kPromotes);
  visit_size<8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192>(
      config.tokens, [&](auto tokens) {
        if constexpr (Traits::kActivationBytes == 1 &&
                      tokens.value <= (IsGrouped ? 8 : kMaxQuantizedTokens)) {
          if (product.quantization.is_pending)
            return launch_tiles<Traits, tokens.value, true, IsGrouped>(product, config, queue);
        }
        if constexpr (tokens.value <= kWidest && has_width(kScheme, tokens.value))
          launch_tiles<Traits, tokens.value, false, IsGrouped>(product, config, queue);
      });
}

template <Scheme S, bool IsGrouped>
void launch_decode(const Matmul& product, const MatmulConfig& config, std::byte* /*scratch*/,
                   const Queue& queue) {
  visit_element<S>(product, [&]<class Element>(Element) {
    visit_traits<S, Element>(product, [&]<class Traits>(Traits) {
      launch_width<Traits, IsGrouped>(product, config, queue);
    });
  });
}

template <Scheme S>
bool quantizes(const Matmul& product, const MatmulConfig& config, const Target& target) {
  return activation_bytes(S) == 1 && quantizes_activations(S, product, config, target);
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
  kernel.quantizes_activations = quantizes<S>;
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
  kernel.quantizes_activations = quantizes<S>;
  kernel.can_activate = can_activate;
  kernel.launch = launch_decode<S, true>;
  return kernel;
}

}  // namespace tightbit::cuda::decode
