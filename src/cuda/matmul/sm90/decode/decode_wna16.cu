#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeWNA16 =
    decode::describe<Scheme::wna16>("hopper_decode_wna16",
                                    "streams the weight's rows, and decodes and scales them "
                                    "in registers, with split-K in a cluster");

}  // namespace tightbit::cuda
