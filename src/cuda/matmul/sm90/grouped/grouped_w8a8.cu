#include "cuda/matmul/sm90/grouped/kernel.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedW8A8 =
    grouped::describe<Scheme::w8a8>("hopper_grouped_w8a8");

}  // namespace tightbit::cuda
