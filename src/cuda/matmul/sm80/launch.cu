#include "cuda/matmul/sm80/epilogue.cuh"
#include "cuda/matmul/sm80/launch.cuh"

namespace tightbit::cuda::mma {
namespace {

/// One CTA for so many strips of each tile, and in it one warp for each fragment.
template <class Acc, int Strips>
__global__ void __launch_bounds__(kWidths.back() / kFragmentTokens * kWarpSize)
    add_strip_parts(const __grid_constant__ Params p) {
  constexpr int kChannels = Strips * kStripChannels;
  __shared__ EpilogueOperands<kWidths.back(), kChannels> operands;
  const Schedule& schedule = p.schedule;
  const uint32_t cut = p.layout.channel_warps.divide(blockIdx.x);
  const auto strip = static_cast<int>(blockIdx.x - cut * p.layout.channel_warps.value()) * Strips;
  Work work{.tile = schedule.tile(p.config, schedule.whole_tiles + cut)};
  work.tile.first_channel += strip * kStripChannels;
  work.tile.channels = kChannels;
  work.tokens = min(p.config.tokens, static_cast<int>(p.product.m) - work.tile.first_token);
  const uint32_t first_cta = schedule.share.divide(cut * schedule.span.value());
  const uint32_t last_cta = schedule.share.divide((cut + 1) * schedule.span.value() - 1);
  const FragmentSums<Acc, Strips> parts{
      .terms = part_of<Acc>(p, static_cast<int>(first_cta + cut), strip),
      .count = static_cast<int>(last_cta - first_cta + 1),
      .term_stride = p.config.tokens * p.config.channels / kQuadChannels,
      .fragment_stride = part_fragment_quads(p)};
  const auto fragment = static_cast<int>(threadIdx.x / kWarpSize);
  const bool exists = fragment * kFragmentTokens < work.tokens;

  ptx::wait_and_launch_dependents();
  start_operands(p, p.product, work, operands);
  ptx::cp_async_commit();
  Quad<Acc> sums[Strips];
  if (exists) parts.template add_up<8 / Strips>(fragment, sums);
  ptx::cp_async_wait<0>();
  __syncthreads();
  if (!exists) return;
  const StripOutputs<decltype(operands)> outputs{
      p.product,
      {p.product.out, work.tile.first_token + work.tokens, static_cast<int>(p.product.n)},
      {work.tile.first_token, work.tile.first_channel},
      operands,
      0,
      p.stores_quads};
  outputs.template write<Acc, Strips>([&](const auto& use) { use(fragment, sums); });
}

}  // namespace

Params params_of(Scheme scheme, const Matmul& product, const MatmulConfig& config,
                 std::byte* scratch, const Target& target) {
  const Variant variant = variant_for(scheme, product, config.tokens);
  const Layout layout = layout_of(variant, product, config);
  return {.product = product,
          .config = config,
          .schedule = schedule_of(variant, product, config, target),
          .layout = layout,
          .planes = planes_of(variant, product, layout),
          .parts = scratch,
          .pass_stride = layout.pass_rows * product.x.stride,
          .encoder = {product.quantization.is_pending ? product.x.format : kFormatId<Int8>, target},
          .quantized_bytes = quantized_bytes(product, config, target),
          .loads_early = product.weight_is_packed && target.features.has(Feature::pdl),
          .stores_quads = can_store_quads(product.out, product.n) &&
                          !(product.has_integer_sums() && product.has_zero_points()),
          .w_factors = FactorTable(product.w),
          .x_factors = FactorTable(product.x)};
}

Grid grid_of(const Params& params) {
  return {params.schedule.ctas(), static_cast<unsigned>(params.layout.warps() * kWarpSize),
          params.layout.bytes + params.quantized_bytes};
}

void add_parts(const Params& params, bool are_integers, const Queue& queue) {
  const uint32_t channel_warps = params.layout.channel_warps.value();
  const Grid grid{int64_t{params.schedule.cut_tiles} * channel_warps,
                  static_cast<unsigned>(params.config.tokens / kFragmentTokens * kWarpSize)};
  if (grid.blocks == 0) return;
  visit_size<1, 2>(params.config.channels / kStripChannels / channel_warps, [&](auto strips) {
    if (are_integers) return launch<add_strip_parts<int32_t, strips.value>>(grid, params, queue);
    launch<add_strip_parts<float, strips.value>>(grid, params, queue);
  });
}

}  // namespace tightbit::cuda::mma
