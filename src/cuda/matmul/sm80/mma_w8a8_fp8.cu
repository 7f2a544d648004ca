#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr MatmulKernel kKernel = mma::describe<Scheme::w8a8, Fp8E4m3, Fp8E5m2>(
    "mma_w8a8_fp8", "multiplies FP8 codes with mma.sync, and promotes the sums every 128 columns",
    Features({Feature::fp8_mma}));

}  // namespace

constinit const MatmulKernel kMmaFp8 = kKernel;
constinit const MatmulKernel kMmaGroupedFp8 = mma::grouped(kKernel, "mma_grouped_w8a8_fp8");

}  // namespace tightbit::cuda
