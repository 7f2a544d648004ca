#include "cuda/mma/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaPlanes = mma::describe<Source::planes>(
    "mma_gguf", "decodes the packed blocks in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace tightbit::cuda
