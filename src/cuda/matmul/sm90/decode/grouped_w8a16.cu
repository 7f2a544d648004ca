#include "cuda/matmul/sm90/decode/launch.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperGroupedDecodeW8A16 =
    decode::describe_grouped<Scheme::w8a16>("hopper_grouped_decode_w8a16");

}  // namespace tightbit::cuda
