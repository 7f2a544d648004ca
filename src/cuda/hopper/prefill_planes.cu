#include "cuda/hopper/prefill_decoding.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperPrefillPlanes = prefill::describe<Source::planes>(
    "hopper_prefill_gguf",
    "decodes the packed blocks in registers for the 16-bit tensor cores, on a persistent grid");

}  // namespace tightbit::cuda
