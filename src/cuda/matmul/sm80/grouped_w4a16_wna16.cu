#include "cuda/matmul/sm80/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaGroupedW4A16 =
    mma::describe_grouped<Scheme::w4a16>("mma_grouped_w4a16");

constinit const MatmulKernel kMmaGroupedWNA16 =
    mma::describe_grouped<Scheme::wna16>("mma_grouped_wna16");

}  // namespace tightbit::cuda
