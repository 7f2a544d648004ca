#include "cuda/matmul/sm80/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaW8A8 =
    mma::describe<Scheme::w8a8>("mma_w8a8", "multiplies INT8 codes with mma.sync, fed by cp.async");

constinit const MatmulKernel kMmaW8A16 = mma::describe<Scheme::w8a16>(
    "mma_w8a16", "decodes the weight in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace tightbit::cuda
