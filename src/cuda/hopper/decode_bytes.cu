#include "cuda/hopper/decode_launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeBytes = decode::describe<Source::bytes>(
    "hopper_decode_16bit",
    "streams the weight and decodes it in registers, splitting K within a cluster");

}  // namespace tightbit::cuda
