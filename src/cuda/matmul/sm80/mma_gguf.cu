#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr MatmulKernel kKernel = mma::describe<Scheme::gguf>(
    "mma_gguf", "decodes the packed blocks in registers for 16-bit mma.sync, fed by cp.async");

}  // namespace

constinit const MatmulKernel kMmaGguf = kKernel;
constinit const MatmulKernel kMmaGroupedGguf = mma::grouped(kKernel, "mma_grouped_gguf");

}  // namespace tightbit::cuda
