// The host's side of the decode kernel for `fused_linear`.
#pragma once

#include <algorithm>

#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda::decode {

template <class Traits, int Tokens, Input I>
void launch_members(const FusedProducts& job, const MatmulConfig& config, const Queue& queue) {
  const std::vector<int64_t> channels = channels_of(job);
  Matmul all = widest(Traits::kScheme, job);
  all.n = 0;
  const auto member = [&](std::size_t index) {
    const Matmul& product = job.products[min_of(index, job.products.size() - 1)];
    const auto first_column = static_cast<const uint16_t*>(product.out.data) -
                              static_cast<const uint16_t*>(job.products[0].out.data);
    const auto* residual = static_cast<const uint16_t*>(job.residual.data);
    FusedParams::Member found{operands_of(Traits::kScheme, product, config),
                              index < job.products.size() ? 0 : static_cast<int>(channels[0]),
                              has_halves(job) ? 0 : static_cast<int>(all.n),
                              residual == nullptr ? nullptr : residual + first_column};
    if (index < channels.size()) all.n += round_up(channels[index], config.channels);
    return found;
  };
  // Those beyond the last start at the grid's end.
  const std::array members{member(0), member(1), member(2)};
  const auto stores_quads = [&](const Matmul& product) {
    return can_store_quads(product.out, has_halves(job) ? channels[0] : product.n);
  };
  const bool has_residual = job.residual.data != nullptr;
  const auto residual_bytes = static_cast<int>(all.m * residual_pitch(config.channels) * 2);
  const Shares shares{.scheduler = {all, config},
                      .cluster_tiles = has_halves(job) ? 2 : 1,
                      .gating = {job.activation.has_value(), job.activation.value_or(Activation{}),
                                 static_cast<int>(channels[0])},
                      .stores_quads = std::ranges::all_of(job.products, stores_quads),
                      .tail_bytes = has_halves(job) ? int{sizeof(TailStorage::of_other_tile)}
                                    : has_residual  ? residual_bytes
                                                    : 0};
  const auto [common, grid] =
      lay_out<Traits, Tokens, I, Mode::fused>(all, config, shares, queue.target);
  launch<hopper_fused_decode<Traits, Tokens, I>>(
      grid, FusedParams{common, members, job.norm, job.residual.strides.row, job.residual_scale},
      queue);
}

template <Scheme S>
void launch_fused(const FusedProducts& job, const MatmulConfig& config, const Queue& queue) {
  visit_element<S>(job.products[0], [&]<class Element>(Element) {
    visit_traits<S, Element>(job.products[0], [&]<class Traits>(Traits) {
      if constexpr (!Traits::kPromotes) {
        if (job.norm.present()) return launch_members<Traits, 8, Input::norm>(job, config, queue);
      }
      visit_size<8, kMaxFusedTokens>(config.tokens, [&](auto tokens) {
        launch_members<Traits, tokens.value, Input::tma>(job, config, queue);
      });
    });
  });
}

}  // namespace tightbit::cuda::decode
