// The host's side of stream-K: its workspace.
#include "cuda/kernels.h"
#include "cuda/matmul/sm90/prefill/config.h"

namespace tightbit::cuda::prefill {
namespace {

int64_t counter_bytes(const Target& target) {
  return round_up<int64_t>(target.processors * sizeof(uint32_t), Arena::kAlignment);
}

}  // namespace

int64_t stream_k_bytes(const MatmulConfig& config, const Target& target) {
  if (config.stream_k == 0) return 0;
  return counter_bytes(target) +
         int64_t{2 * sizeof(float)} * target.processors * config.tokens * config.channels;
}

StreamKWorkspace start_stream_k(const TileScheduler& scheduler, std::byte* scratch,
                                const Queue& queue) {
  if (scheduler.streamed_tiles() == 0) return {};
  const std::span counters(reinterpret_cast<uint32_t*>(scratch), scheduler.ctas());
  clear_counters(counters, queue);
  return {counters.data(), scratch + counter_bytes(queue.target)};
}

}  // namespace tightbit::cuda::prefill
