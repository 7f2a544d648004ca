#include "cuda/matmul/sm90/grouped/kernel.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedW4A8 =
    grouped::describe<Scheme::w4a8>("hopper_grouped_w4a8");

}  // namespace tightbit::cuda
