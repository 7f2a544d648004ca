#include "cuda/matmul/sm80/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaGroupedGguf =
    mma::describe_grouped<Scheme::gguf>("mma_grouped_gguf");

}  // namespace tightbit::cuda
