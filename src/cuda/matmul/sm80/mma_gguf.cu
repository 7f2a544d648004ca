#include "cuda/matmul/sm80/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaGguf = mma::describe<Scheme::gguf>(
    "mma_gguf", "decodes the packed blocks in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace tightbit::cuda
