#include "cuda/hopper/decode_launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperDecodeDirect = decode::describe<Source::direct>(
    "hopper_decode_8bit",
    "streams the weight through the 8-bit tensor cores, splitting K within a cluster");

constinit const MatmulKernel kHopperDecodeQuads = decode::describe<Source::quads>(
    "hopper_decode_fp4_fp8",
    "streams the weight and widens it for the FP8 tensor cores, splitting K within a cluster");

}  // namespace tightbit::cuda
