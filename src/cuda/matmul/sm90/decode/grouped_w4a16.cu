#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedDecodeW4A16 =
    decode::describe_grouped<Scheme::w4a16>("hopper_grouped_decode_w4a16");

}  // namespace tightbit::cuda
