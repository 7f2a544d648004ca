#include "cuda/hopper/decode_launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodePlanes = decode::describe<Source::planes>(
    "hopper_decode_gguf",
    "streams the packed blocks and decodes them in registers, splitting K within a cluster");

}  // namespace tightbit::cuda
