#include "cuda/matmul/sm80/epilogue.cuh"
#include "cuda/matmul/sm80/launch.cuh"

namespace tightbit::cuda::mma {
namespace {

constexpr int kAddingWarps = 4;

/// One CTA for each strip of each tile.
template <class Acc>
__global__ void __launch_bounds__(kAddingWarps* kWarpSize)
    add_strip_parts(const __grid_constant__ Params p) {
  __shared__ EpilogueOperands<kWidths.back(), kStripChannels> operands;
  const Schedule& schedule = p.schedule;
  const uint32_t strips = p.config.channels / kStripChannels;
  const uint32_t cut = blockIdx.x / strips;
  const auto strip = static_cast<int>(blockIdx.x % strips);
  Tile tile = schedule.walk.tile(p.config.tokens, p.config.channels, schedule.whole_tiles + cut);
  tile.first_channel += strip * kStripChannels;
  tile.channels = kStripChannels;
  const int tokens = min(tile.tokens, static_cast<int>(p.product.m) - tile.first_token);
  const uint32_t first_cta = schedule.share.divide(cut * schedule.span.value());
  const uint32_t last_cta = schedule.share.divide((cut + 1) * schedule.span.value() - 1);
  const Quad<Acc>* terms = part_of<Acc>(p, static_cast<int>(first_cta + cut), strip);
  const FragmentSums<Acc> sums{static_cast<int>(threadIdx.x) / kWarpSize,
                               kAddingWarps,
                               static_cast<int>(ceil_div(tokens, kFragmentTokens)),
                               terms,
                               static_cast<int>(last_cta - first_cta + 1),
                               p.config.tokens * p.config.channels / kQuadChannels};
  ptx::wait_and_launch_dependents();
  operands.fetch(p.product, tile, threadIdx.x, blockDim.x);
  __syncthreads();
  write_strip<4, 4>(sums, p.product,
                    {p.product.out, tile.first_token + tokens, static_cast<int>(p.product.n)},
                    {tile.first_token, tile.first_channel}, operands, 0, p.stores_quads);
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
                          !(product.has_integer_sums() && product.has_zero_points())};
}

Grid grid_of(const Params& params) {
  return {params.schedule.ctas(), static_cast<unsigned>(params.layout.warps() * kWarpSize),
          params.layout.bytes + params.quantized_bytes};
}

void add_parts(const Params& params, bool are_integers, const Queue& queue) {
  const Grid grid{int64_t{params.schedule.cut_tiles} * (params.config.channels / kStripChannels),
                  kAddingWarps * kWarpSize};
  if (grid.blocks == 0) return;
  if (are_integers) return launch<add_strip_parts<int32_t>>(grid, params, queue);
  launch<add_strip_parts<float>>(grid, params, queue);
}

}  // namespace tightbit::cuda::mma
