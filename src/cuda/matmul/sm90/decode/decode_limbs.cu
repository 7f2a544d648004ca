// The decode kernel for INT8 with outliers: see ../outliers.cu. Two limbs take the room of a 16-bit
// float, so it has the stages and the configurations of W8A16.
#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda::decode {

MatmulConfig choose_for_limbs(Matmul product, const Target& target) {
  // The width between these has no registers for two sets of accumulators.
  if (product.m > 96) product.m = kMaxLimbTokens;
  return fastest(Scheme::w8a16, product, target, std::nullopt).config;
}

void launch_limbs(const Matmul& product, const MatmulConfig& config, const Queue& queue) {
  visit_size<8, 16, 32, 48, 64, 80, 96, kMaxLimbTokens>(config.tokens, [&](auto tokens) {
    launch_tiles<MmaTraits<Scheme::w8a16, Int8, false>, tokens.value, Input::tma, false>(
        product, config, queue);
  });
}

}  // namespace tightbit::cuda::decode
