// Hopper's kernels for generic/outliers.h. Under batch invariance, few tokens must be rounded too.
// The decode kernel then takes all of both limbs, for the same integer.
#include "cuda/kernels.h"
#include "cuda/matmul/generic/outliers.h"
#include "cuda/matmul/sm90/decode/config.h"
#include "cuda/matmul/sm90/prefill/kernel.cuh"

namespace tightbit::cuda {
namespace {

void quantize_and_multiply(const Matmul& product, const MatmulConfig& config, Steps& steps) {
  const SeparatedOutliers limbs = separate_outliers(product, steps);
  const Queue& queue = steps.queue();
  auto* scratch =
      steps.take<std::byte>(kHopperPrefillW8A8.scratch_bytes(limbs.product, config, queue.target));
  if (!steps.runs()) return;
  const int64_t pitch = limbs.product.x.stride;
  const prefill::HighLimbs high{
      .x = tensor_map({limbs.high, product.m, pitch, pitch},
                      {min_of(static_cast<int>(product.m), prefill::kRows), kRowBytes}),
      .w = tensor_map({limbs.gathered, product.n, pitch / 2, pitch / 2},
                      {config.channels / config.cluster, kRowBytes}),
      .k_tiles = limbs.k_tiles};
  prefill::launch_with_high_limbs(limbs.product, config, scratch, queue, high);
}

void quantize_and_multiply_few(const Matmul& product, const MatmulConfig& config, Steps& steps) {
  const Matmul limbs = interleave_limbs(product, steps);
  if (steps.runs()) decode::launch_limbs(limbs, config, steps.queue());
}

bool accepts(const Matmul& product, const Target& target) {
  return may_round_to_limbs(product, target) &&
         kHopperPrefillW8A8.accepts(of_low_limbs(product), target);
}

bool suits(const Matmul& product, const Target& target) {
  return target.batch_invariant || prefill::outliers_pay(product, of_low_limbs(product), target);
}

}  // namespace

constinit const MatmulKernel kHopperDecodeOutliers = in_steps<quantize_and_multiply_few>({
    .name = "hopper_decode_w8a8_outliers",
    .purpose = "x is rounded to two INT8 limbs, as it would be in a large batch",
    .needs = sm90_needs(Scheme::w8a8),
    .row_alignment = kTensorMapAlignment,
    .accepts =
        [](const Matmul& product, const Target& target) {
          return target.batch_invariant && product.m <= decode::kMaxLimbTokens &&
                 may_round_to_limbs(product, target) && has_32_bit_extents(product);
        },
    .choose = [](const Matmul& product,
                 const Target& target) { return decode::choose_for_limbs(product, target); },
});

constinit const MatmulKernel kHopperPrefillOutliers = in_steps<quantize_and_multiply>({
    .name = "hopper_prefill_w8a8_outliers",
    .purpose = "x is rounded for the INT8 tensor cores, with a second limb for its outliers",
    .needs = sm90_needs(Scheme::w8a8),
    .row_alignment = kTensorMapAlignment,
    .accepts = accepts,
    .suits = suits,
    .choose =
        [](const Matmul& product, const Target& target) {
          return kHopperPrefillW8A8.choose(of_low_limbs(product), target);
        },
    .candidates =
        [](const Matmul& product, const Target& target) {
          return kHopperPrefillW8A8.candidates(of_low_limbs(product), target);
        },
});

}  // namespace tightbit::cuda
