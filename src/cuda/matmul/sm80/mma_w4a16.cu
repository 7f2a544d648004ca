#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr MatmulKernel kKernel = mma::describe<Scheme::w4a16>(
    "mma_w4a16", "decodes the packed weight in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace

constinit const MatmulKernel kMmaW4A16 = kKernel;
constinit const MatmulKernel kMmaGroupedW4A16 = mma::grouped(kKernel, "mma_grouped_w4a16");

}  // namespace tightbit::cuda
