#include "cuda/mma/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMma16Bit{
    .name = "mma_16bit",
    .purpose = "decodes the weight in registers for 16-bit mma.sync, fed by cp.async",
    .row_alignment = mma::kPieceBytes,
    .widen_activations_to = DType::float16,
    .accepts = [](const Matmul& product, const Target&) { return is_16bit_pair(product); },
    .choose = mma::choose,
    .candidates = mma::candidates,
    .scratch_bytes = mma::scratch_bytes,
    .launch =
        [](const Matmul& product, const MatmulConfig& config, std::byte* scratch,
           const Queue& queue) {
          visit_16bit(product, [&]<class Element>(Element) {
            mma::launch_mma<Element>(product, config, scratch, queue);
          });
        },
};

}  // namespace tightbit::cuda
