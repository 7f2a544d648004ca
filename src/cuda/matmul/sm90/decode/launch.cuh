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

/// The shared memory that leaves an SM no room for more than its share of the CTAs. Otherwise those
/// that the grid before has left early take more, and all wait for them. Between dense
/// products of one shape that costs more than it gains, as their grids no longer overlap.
inline int spread(int64_t ctas, int cluster, const Target& target) {
  const auto share =
      static_cast<int>(min_of<int64_t>(ctas_per_sm(ctas, cluster, target), kMaxStages));
  return (kSm90SharedBytes + kReservedBytes) / (share + 1) - kReservedBytes + kTileAlignment / 4;
}

/// What a launch's shared memory and parameters depend on, beside its configuration.
struct Shares {
  TileScheduler scheduler;
  /// The tiles whose outputs are added or gated together.
  int cluster_tiles = 1;
  Gating gating;
  bool stores_quads = false;
  int tail_bytes = 0;
};

struct Launch {
  Params params;
  Grid grid;
};

/// `product` has the largest stages.
template <class Traits, int Tokens, Input I, Mode M>
Launch lay_out(const Matmul& product, const MatmulConfig& config, const Shares& shares,
               const Target& target) {
  const int channels = config.channels;
  const int k_slices = k_slices_of(config);
  Pipelines pipelines = pipelines_of(config, Traits::kScheme, product);
  const bool scaled = scales_accumulators(product);
  const auto control_bytes = [&] {
    const int scales = scaled ? pipelines.x.stages * (channels + Tokens) : 0;
    return static_cast<int>(sizeof(Control<Traits::kScheme, Tokens>) + scales * sizeof(float));
  };
  const QuantizerLayout quantizer =
      I == Input::quantizer ? quantizer_layout(product, config, target) : QuantizerLayout{};
  const int own_x_bytes = I == Input::norm ? NormalizedTokens::bytes(product) : quantizer.bytes;
  if constexpr (I != Input::tma) {
    // x takes its room from the weight's pipeline only where there is no other.
    const int room =
        pipelines.table_offset() + shared_slack(pipelines.bytes() + control_bytes()) - own_x_bytes;
    pipelines.w.stages = k_slices * clamped(room / pipelines.w.stage_bytes / k_slices,
                                            kMinStagesPerSlice, config.stages / k_slices);
    pipelines.x = {.stages = pipelines.w.stages};
  }
  const int ctas = config.split_k * shares.cluster_tiles;
  const bool stores_quads = shares.stores_quads;
  const bool is_direct = M == Mode::dense && ctas * k_slices == 1 && stores_quads &&
                         !(product.has_integer_sums() && product.has_zero_points());
  const int inbox = is_direct ? 0 : inbox_bytes(config, ctas);
  const int tail_bytes = shares.tail_bytes + own_x_bytes;
  const bool overlays = inbox > shared_slack(pipelines.bytes() + control_bytes() + tail_bytes);
  const int control_offset = max_of(pipelines.bytes(), overlays ? inbox : 0);
  const int inbox_offset = control_offset + control_bytes();
  const int tail_offset = inbox_offset + (overlays ? 0 : inbox);
  const auto x_rows = static_cast<int>(
      min_of<int64_t>(config.tokens, product.groups.unsorted.pairs > 0 ? 1 : product.m));
  Gating gating = shares.gating;
  gating.is_usual = gating.has_halves() && stores_quads && !gating.activation.limits_result &&
                    gating.activation.function == Activation::Function::silu;
  const int64_t blocks = shares.scheduler.ctas();
  const Params params{
      .x = I == Input::tma ? tensor_map(product.x, product.m, product.k, {x_rows, kRowBytes})
                           : CUtensorMap{},
      .scheduler = shares.scheduler,
      .config = config,
      .row_warps = FastDivisor(channels / kWarpRows),
      .k_slices = k_slices,
      .pipelines = pipelines,
      .x_bytes = I == Input::tma ? Traits::kActivationBytes * x_rows * kRowBytes : 0,
      .control_offset = control_offset,
      .tail_offset = tail_offset,
      .own_x_offset = tail_offset + shares.tail_bytes,
      .is_clustered = ctas * quantizer.cluster_tiles > 1,
      .scaled = scaled,
      .batch_invariant = target.batch_invariant,
      .reduction = {.ctas = FastDivisor(ctas),
                    .parts = ctas * k_slices,
                    .inbox_offset = overlays ? 0 : inbox_offset,
                    .is_direct = is_direct,
                    // No CTA may exit while another may still read its amax.
                    .syncs_first = overlays || quantizer.amax_ctas > 1,
                    .stores_quads = stores_quads},
      .gating = gating,
      .encoder = {I == Input::quantizer ? product.x.format : kFormatId<Int8>, target},
      .quantizer = quantizer,
  };
  return {params,
          {.blocks = blocks,
           .threads = config.warpgroups * kWarpgroupThreads + kProducerWarps * kWarpSize,
           .shared_bytes = max_of(tail_offset + tail_bytes,
                                  M != Mode::dense ? spread(blocks, ctas, target) : 0),
           .cluster = ctas * quantizer.cluster_tiles}};
}

inline Operands operands_of(Scheme scheme, const Matmul& product, const MatmulConfig& config) {
  const MatrixStack stack{product.groups.count, product.groups.weight_bytes};
  return {{scheme, product.w, product.n, product.k, config.channels, kTileK, stack}, product};
}

template <class Traits, int Tokens, Input I, bool IsGrouped>
void launch_tiles(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  const Groups& groups = product.groups;
  const auto outputs = static_cast<int>(product.n / gated_tiles(groups));
  const Shares shares{.scheduler = IsGrouped
                                       ? schedule_groups(product, config)
                                       : TileScheduler(product, config, {.shifts_last_tile = true}),
                      .cluster_tiles = cluster_tiles(groups),
                      .gating = {groups.activates, groups.activation, outputs},
                      .stores_quads = can_store_quads(product.out, outputs),
                      .tail_bytes = IsGrouped ? int{sizeof(TailStorage)} : 0};
  const auto [common, grid] = lay_out<Traits, Tokens, I, IsGrouped ? Mode::grouped : Mode::dense>(
      product, config, shares, queue.target);
  const SingleParams params{common, operands_of(Traits::kScheme, product, config)};
  if constexpr (IsGrouped) {
    launch<hopper_grouped_decode<Traits, Tokens, I>>(grid, params, queue);
  } else {
    launch<hopper_decode<Traits, Tokens, I>>(grid, params, queue);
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
            return launch_tiles<Traits, tokens.value, Input::quantizer, IsGrouped>(product, config,
                                                                                   queue);
        }
        if constexpr (tokens.value <= kWidest && has_width(kScheme, tokens.value))
          launch_tiles<Traits, tokens.value, Input::tma, IsGrouped>(product, config, queue);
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
    return fastest(S, product, target, fixed_split_k(S, product, target)).config;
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
  kernel.can_combine = can_combine;
  kernel.launch = launch_decode<S, true>;
  return kernel;
}

}  // namespace tightbit::cuda::decode
