#include "cuda/hopper/decode_launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodePairs = decode::describe<Source::pairs>(
    "hopper_decode_packed",
    "streams the packed weight and decodes it in registers, splitting K within a cluster");

}  // namespace tightbit::cuda
