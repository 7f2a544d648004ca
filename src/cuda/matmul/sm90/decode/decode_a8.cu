#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeW8A8 = decode::describe<Scheme::w8a8>(
    "hopper_decode_w8a8",
    "streams the weight through the 8-bit tensor cores, with split-K in a cluster");

constinit const MatmulKernel kHopperDecodeW4A8 = decode::describe<Scheme::w4a8>(
    "hopper_decode_w4a8",
    "streams the weight and widens it for the FP8 tensor cores, with split-K in a cluster");

}  // namespace tightbit::cuda
