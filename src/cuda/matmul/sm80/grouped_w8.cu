#include "cuda/matmul/sm80/mma.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kMmaGroupedW8A8 =
    mma::describe_grouped<Scheme::w8a8>("mma_grouped_w8a8");

constinit const MatmulKernel kMmaGroupedW8A16 =
    mma::describe_grouped<Scheme::w8a16>("mma_grouped_w8a16");

}  // namespace tightbit::cuda
