#include "cuda/matmul/sm90/grouped/kernel.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedW4A16 =
    grouped::describe<Scheme::w4a16>("hopper_grouped_w4a16");

}  // namespace tightbit::cuda
