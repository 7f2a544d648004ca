#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr MatmulKernel kKernel = mma::describe<Scheme::w8a16>(
    "mma_w8a16", "decodes the weight in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace

constinit const MatmulKernel kMmaW8A16 = kKernel;
constinit const MatmulKernel kMmaGroupedW8A16 = mma::grouped(kKernel, "mma_grouped_w8a16");

}  // namespace tightbit::cuda
