#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr MatmulKernel kKernel = mma::describe<Scheme::wna16>(
    "mma_wna16",
    "decodes and scales the weight's rows in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace

constinit const MatmulKernel kMmaWNA16 = kKernel;
constinit const MatmulKernel kMmaGroupedWNA16 = mma::grouped(kKernel, "mma_grouped_wna16");

}  // namespace tightbit::cuda
