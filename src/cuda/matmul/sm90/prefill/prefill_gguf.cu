#include "cuda/matmul/sm90/prefill/mixed_input.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperPrefillGguf = prefill::describe<Scheme::gguf>(
    "hopper_prefill_gguf",
    "decodes the packed blocks in registers for the 16-bit tensor cores, on a persistent grid");

}  // namespace tightbit::cuda
