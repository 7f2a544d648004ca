#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeW8A16 = decode::describe<Scheme::w8a16>(
    "hopper_decode_w8a16",
    "streams the weight and decodes it in registers, with split-K in a cluster");

}  // namespace tightbit::cuda
