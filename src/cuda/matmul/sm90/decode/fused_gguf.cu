#include "cuda/matmul/sm90/decode/launch_fused.cuh"

namespace tightbit::cuda::decode {

template void launch_fused<Scheme::gguf>(const FusedProducts&, const MatmulConfig&, const Queue&);

}  // namespace tightbit::cuda::decode
