#include "cuda/hopper/prefill_decoding.cuh"

namespace tightbit::cuda {

constinit const MatmulKernel kHopperPrefillPairs = prefill::describe<Source::pairs>(
    "hopper_prefill_packed",
    "decodes the packed weight in registers for the 16-bit tensor cores, on a persistent grid");

constinit const MatmulKernel kHopperPrefillQuads = prefill::describe<Source::quads>(
    "hopper_prefill_fp4_fp8",
    "widens the weight in registers for the FP8 tensor cores, on a persistent grid");

}  // namespace tightbit::cuda
