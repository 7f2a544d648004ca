// Quantization under scales that are chosen from the values: which kernels a job gets.
#include "cuda/convert/steps.h"

namespace tightbit::cuda {

int64_t quantize_scratch_bytes(const Quantize& job) {
  if (is_gguf(job.format)) return 0;
  if (formats()[job.format].has_global_scale) return kGlobalScaleScratchBytes;
  if (job.blocks.count() == 0 || job.policy.rule == ScaleRule::mse || fits_a_team(job)) return 0;
  return max_of<int64_t>(read_twice_scratch_bytes(job), kWholeTensorScratchBytes);
}

void quantize(const Quantize& job, std::byte* scratch, const Queue& queue) {
  if (is_gguf(job.format)) return encode_gguf(job, queue);
  if (job.new_global_scale != nullptr) choose_global_scale(job, scratch, queue);
  if (job.blocks.count() == 0) return;
  if (job.policy.rule == ScaleRule::mse) {
    search_scales(job, queue);
    if (job.x.shape.count() > 0) encode(job.encode, queue);
    return;
  }
  if (formats()[job.format].has_fixed_block) return quantize_fixed_blocks(job, queue);
  if (fits_a_team(job)) return quantize_once(job, queue);
  if (is_whole_tensor(job)) return quantize_whole_tensor(job, scratch, queue);
  quantize_twice(job, scratch, queue);
}

}  // namespace tightbit::cuda
