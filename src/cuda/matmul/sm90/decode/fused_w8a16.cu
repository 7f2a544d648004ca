#include "cuda/matmul/sm90/decode/launch_fused.cuh"

namespace tightbit::cuda::decode {

template void launch_fused<Scheme::w8a16>(const FusedProducts&, const MatmulConfig&, const Queue&);

}  // namespace tightbit::cuda::decode
