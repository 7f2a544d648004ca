#include "cuda/matmul/sm90/grouped/kernel.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedGguf =
    grouped::describe<Scheme::gguf>("hopper_grouped_gguf");

}  // namespace tightbit::cuda
