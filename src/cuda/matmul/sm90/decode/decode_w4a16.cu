#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeW4A16 = decode::describe<Scheme::w4a16>(
    "hopper_decode_w4a16",
    "streams the packed weight and decodes it in registers, with split-K in a cluster");

}  // namespace tightbit::cuda
