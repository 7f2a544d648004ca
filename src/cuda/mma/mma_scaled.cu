#include "cuda/mma/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaPairs = mma::describe<Source::pairs>(
    "mma_packed", "decodes the packed weight in registers for 16-bit mma.sync, fed by cp.async");

constinit const MatmulKernel kMmaScaledRows = mma::describe<Source::scaled_rows>(
    "mma_scaled",
    "decodes and scales the weight's rows in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace tightbit::cuda
