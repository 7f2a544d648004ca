#include "cuda/matmul/sm90/prefill/mixed_input.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperPrefillW4A16 = prefill::describe<Scheme::w4a16>(
    "hopper_prefill_w4a16",
    "decodes the packed weight in registers for the 16-bit tensor cores, on a persistent grid");

constinit const MatmulKernel kHopperPrefillW4A8 = prefill::describe<Scheme::w4a8>(
    "hopper_prefill_w4a8",
    "widens the weight in registers for the FP8 tensor cores, on a persistent grid");

}  // namespace tightbit::cuda
