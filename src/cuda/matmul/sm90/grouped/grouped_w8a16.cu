#include "cuda/matmul/sm90/grouped/kernel.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedW8A16 =
    grouped::describe<Scheme::w8a16>("hopper_grouped_w8a16");

}  // namespace tightbit::cuda
