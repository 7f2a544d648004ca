#include "cuda/matmul/sm80/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaW4A16 = mma::describe<Scheme::w4a16>(
    "mma_w4a16", "decodes the packed weight in registers for 16-bit mma.sync, fed by cp.async");

constinit const MatmulKernel kMmaWNA16 = mma::describe<Scheme::wna16>(
    "mma_wna16",
    "decodes and scales the weight's rows in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace tightbit::cuda
