#include "cuda/hopper/prefill_decoding.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperPrefillBytes = prefill::describe<Source::bytes>(
    "hopper_prefill_16bit",
    "decodes the weight in registers for the 16-bit tensor cores, on a persistent grid");

constinit const MatmulKernel kHopperPrefillScaledRows =
    prefill::describe<Source::scaled_rows>("hopper_prefill_scaled",
                                           "decodes and scales the weight's rows in registers for "
                                           "the 16-bit tensor cores, on a persistent grid");

}  // namespace tightbit::cuda
