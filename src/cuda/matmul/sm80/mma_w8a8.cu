#include "cuda/matmul/generic/outliers.h"
#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr MatmulKernel kKernel = mma::describe<Scheme::w8a8, Int8>(
    "mma_w8a8", "multiplies INT8 codes with mma.sync, fed by cp.async");

void round_and_multiply(const Matmul& product, const MatmulConfig& config, Steps& steps) {
  const SeparatedOutliers limbs = separate_outliers(product, steps);
  const Target& target = steps.queue().target;
  auto* scratch = steps.take<std::byte>(kKernel.scratch_bytes(limbs.product, config, target));
  if (!steps.runs()) return;
  mma::Params params = mma::params_of(Scheme::w8a8, limbs.product, config, scratch, target);
  const auto pitch = static_cast<int>(limbs.product.x.stride);
  params.high = {{limbs.high, pitch, pitch}, {limbs.gathered, pitch / 2, pitch / 2}, limbs.k_tiles};
  mma::launch_tiles<MmaTraits<Scheme::w8a8, Int8, false>>(params, steps.queue());
}

}  // namespace

constinit const MatmulKernel kMmaOutliers = in_steps<round_and_multiply>({
    .name = "mma_w8a8_outliers",
    .purpose = "x is rounded for the INT8 tensor cores, with a second limb for its outliers",
    .row_alignment = kKernel.row_alignment,
    .accepts =
        [](const Matmul& product, const Target& target) {
          return !target.batch_invariant && !target.features.has(Feature::wgmma) &&
                 may_round_to_limbs(product, target) &&
                 kKernel.accepts(of_low_limbs(product), target);
        },
    .suits = mma::outliers_pay,
    .choose = [](const Matmul& product,
                 const Target& target) { return kKernel.choose(of_low_limbs(product), target); },
    .candidates =
        [](const Matmul& product, const Target& target) {
          return kKernel.candidates(of_low_limbs(product), target);
        },
});

constinit const MatmulKernel kMmaW8A8 = kKernel;
constinit const MatmulKernel kMmaGroupedW8A8 = mma::grouped(kKernel, "mma_grouped_w8a8");

}  // namespace tightbit::cuda
