#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedGguf =
    decode::describe_grouped<Scheme::gguf>("hopper_grouped_gguf");

}  // namespace tightbit::cuda
