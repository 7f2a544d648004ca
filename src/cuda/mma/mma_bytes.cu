#include "cuda/mma/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaDirect = mma::describe<Source::direct>(
    "mma_8bit", "multiplies INT8 codes with mma.sync, fed by cp.async");

constinit const MatmulKernel kMmaBytes = mma::describe<Source::bytes>(
    "mma_16bit", "decodes the weight in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace tightbit::cuda
