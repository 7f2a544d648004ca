#include "cuda/mma/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMma8Bit{
    .name = "mma_8bit",
    .purpose = "multiplies INT8 codes with mma.sync, fed by cp.async",
    .row_alignment = mma::kPieceBytes,
    .accepts = [](const Matmul& product, const Target&) { return is_int8_pair(product); },
    .choose = mma::choose,
    .candidates = mma::candidates,
    .scratch_bytes = mma::scratch_bytes,
    .launch = mma::launch_mma<Int8>,
};

}  // namespace tightbit::cuda
