#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedDecodeGguf =
    decode::describe_grouped<Scheme::gguf>("hopper_grouped_decode_gguf");

}  // namespace tightbit::cuda
