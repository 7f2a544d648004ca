#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeGguf = decode::describe<Scheme::gguf>(
    "hopper_decode_gguf",
    "streams the packed blocks and decodes them in registers, with split-K in a cluster");

}  // namespace tightbit::cuda
