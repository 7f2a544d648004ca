#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedDecodeW8A8 =
    decode::describe_grouped<Scheme::w8a8>("hopper_grouped_decode_w8a8");

constinit const MatmulKernel kHopperGroupedDecodeW4A8 =
    decode::describe_grouped<Scheme::w4a8>("hopper_grouped_decode_w4a8");

}  // namespace tightbit::cuda
