// The kernels of Scheme::w4a4, which is `fp4_gemm`'s. Each widens x into the workspace first.
#include "cuda/matmul/common/steps.h"
#include "cuda/matmul/sm90/decode/launch.cuh"
#include "cuda/matmul/sm90/prefill/mixed_input.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kPieceColumns = 32;
constexpr int kThreads = 256;

struct WideningParams {
  Operand x;
  uint32_t row_threads;
  int64_t threads;
  uint4* out;
};

/// Four threads share 32 columns. Thread j writes pair j of each word: see weights/w4a4.cuh.
__global__ void __launch_bounds__(kThreads)
    widen_permuted(const __grid_constant__ WideningParams p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = thread / p.row_threads;
  const auto piece = static_cast<uint32_t>(thread - token * p.row_threads) / 4;
  ptx::wait_and_launch_dependents();
  if (thread >= p.threads) return;
  const uint4 words = reinterpret_cast<const uint4*>(p.x.data + token * p.x.stride)[piece];
  const auto* codes = static_cast<const uint8_t*>(p.x.block_scale.address({0, token, 2 * piece}));
  const uint32_t scales = decode_pair<Fp8E4m3, BFloat16>(codes[0] | codes[1] << 8, 0);
  const auto pair = [&](uint32_t word, int block) {
    return ptx::multiply_pairs<BFloat16>(
        decode_nibbles<Nvfp4, BFloat16>(word >> (threadIdx.x % 4 * 4)),
        ptx::repeat_half(scales, block));
  };
  p.out[thread] = {pair(words.x, 0), pair(words.y, 0), pair(words.z, 1), pair(words.w, 1)};
}

template <const MatmulKernel& Inner>
void widen_and_multiply(const Matmul& given, const MatmulConfig& config, Steps& steps) {
  const int64_t row_threads = given.k / kPieceColumns * 4;
  const int64_t threads = given.m * row_threads;
  const WideningParams params{given.x, static_cast<uint32_t>(row_threads), threads,
                              steps.take<uint4>(threads)};
  steps.launch<widen_permuted>({ceil_div(threads, kThreads), kThreads}, params);
  Matmul product = given;
  product.x = {.dtype = DType::bfloat16,
               .data = reinterpret_cast<const uint8_t*>(params.out),
               .stride = 2 * given.k,
               .global_scale = given.x.global_scale};

  ScaleTable& scales = product.w.block_scale;
  // The widening has waited for whatever wrote the weight, before it lets the next grid start.
  product.weight_is_packed = is_aligned(scales.data, kTensorMapAlignment);
  if (!is_aligned(scales.data, kTensorMapAlignment)) {
    const int64_t bytes = ceil_div(given.n, kSwizzleRows) * scales.strides.row;
    const auto aligned = MutableView::matrix(steps.take<uint8_t>(bytes), DType::uint8, 1, bytes);
    if (steps.runs())
      copy(View::matrix(scales.data, DType::uint8, 1, bytes), aligned, steps.queue());
    scales.data = aligned.data;
  }
  steps.multiply(Inner, product, config);
}

constexpr MatmulKernel kDecode = decode::describe<Scheme::w4a4>(
    "hopper_decode_w4a4",
    "streams row-major NVFP4 and decodes it in registers, with split-K in a cluster");
constexpr MatmulKernel kPrefill = prefill::describe<Scheme::w4a4>(
    "hopper_prefill_w4a4",
    "decodes row-major NVFP4 in registers for the 16-bit tensor cores, on a persistent grid");

}  // namespace

constinit const MatmulKernel kHopperDecodeW4A4 = in_steps<widen_and_multiply<kDecode>>(kDecode);
constinit const MatmulKernel kHopperPrefillW4A4 = in_steps<widen_and_multiply<kPrefill>>(kPrefill);

}  // namespace tightbit::cuda
