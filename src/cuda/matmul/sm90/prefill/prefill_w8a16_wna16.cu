#include "cuda/matmul/sm90/prefill/mixed_input.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperPrefillW8A16 = prefill::describe<Scheme::w8a16>(
    "hopper_prefill_w8a16",
    "decodes the weight in registers for the 16-bit tensor cores, on a persistent grid");

constinit const MatmulKernel kHopperPrefillWNA16 =
    prefill::describe<Scheme::wna16>("hopper_prefill_wna16",
                                     "decodes and scales the weight's rows in registers for "
                                     "the 16-bit tensor cores, on a persistent grid");

}  // namespace tightbit::cuda
