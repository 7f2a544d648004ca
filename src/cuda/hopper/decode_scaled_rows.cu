#include "cuda/hopper/decode_launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeScaledRows =
    decode::describe<Source::scaled_rows>("hopper_decode_scaled",
                                          "streams the weight's rows, and decodes and scales them "
                                          "in registers, splitting K within a cluster");

}  // namespace tightbit::cuda
