// float32 activations by a weight that bfloat16 holds exactly. Each token becomes three, its limbs,
// for that weight's usual kernel, and a last kernel adds up their outputs.
#include "cuda/matmul/generic/limbs.cuh"

#include <array>

#include "cuda/kernels.h"

namespace tightbit::cuda {
namespace {

constexpr int kLimbs = 3;
/// It bounds the workspace.
constexpr int kPassTokens = 1024;

struct SplitParams {
  View x;
  int64_t columns;
  LimbPlanes planes;
  Walk walk;
};

__global__ void __launch_bounds__(Walk::kThreads)
    split_limbs(const __grid_constant__ SplitParams p) {
  const Position start = p.walk.start(blockIdx.x);
  ptx::launch_dependents_and_wait();
  if (start.column >= p.columns) return;
  Chunk<uint32_t> chunks[Walk::kChunksPerThread];
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i)
    chunks[i] = Chunk<uint32_t>::load(p.x, p.walk.chunk(start, i));
#pragma unroll
  for (int i = 0; i < Walk::kChunksPerThread; ++i) {
    const Position at = p.walk.chunk(start, i);
    float values[kChunk];
    widen<Float32>(chunks[i], values);
    if (at.column < p.columns) p.planes.store(at.row, at.column, values);
  }
}

struct SumParams {
  /// [limb][token][channel]
  const float* parts;
  int64_t m;
  int64_t n;
  int64_t stride;
  Bias bias;
  Output out;
};

constexpr int kSumThreads = 256;

__global__ void __launch_bounds__(kSumThreads) add_limbs(const __grid_constant__ SumParams p) {
  const int64_t quad = int64_t{blockIdx.x} * kSumThreads + threadIdx.x;
  const int64_t token = quad / (p.stride / 4);
  const int64_t first = 4 * quad - token * p.stride;
  ptx::wait_and_launch_dependents();
  if (token >= p.m) return;
  float parts[kLimbs][4];
#pragma unroll
  for (int limb = 0; limb < kLimbs; ++limb) {
    const float4 four = reinterpret_cast<const float4*>(p.parts + limb * p.m * p.stride)[quad];
    memcpy(parts[limb], &four, sizeof(four));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i >= p.n) break;
    // Where the high limb's output has overflowed, the others' may have too, with either sign.
    const float high = parts[0][i];
    const float sum = is_finite(high) ? parts[2][i] + parts[1][i] + high : high;
    store_float(p.out.data, p.out.dtype, token * p.out.stride + first + i,
                sum + p.bias.at(first + i));
  }
}

/// The product of the limbs, but for its addresses.
Matmul of_limbs(Matmul product) {
  product.m = kLimbs * min_of<int64_t>(product.m, kPassTokens);
  product.x = {.dtype = DType::bfloat16, .stride = 2 * round_up(product.k, kChunk)};
  product.bias = {};
  product.out = {.dtype = DType::float32, .stride = round_up(product.n, 4)};
  return product;
}

template <const MatmulKernel& Inner>
void multiply_limbs(const Matmul& product, const MatmulConfig& config, Steps& steps) {
  Matmul inner = of_limbs(product);
  const int64_t columns = inner.x.stride / 2;
  const LimbPlanes planes{steps.take<uint16_t>(inner.m * columns),
                          columns,
                          product.m * columns,
                          kLimbs,
                          {Limb::high, Limb::middle, Limb::low}};
  auto* parts = steps.take<float>(inner.m * inner.out.stride);
  inner.x.data = reinterpret_cast<const uint8_t*>(planes.data);
  inner.out.data = parts;
  split_into_limbs(product, columns, planes, steps);
  steps.multiply(Inner, inner, config);
  steps.launch<add_limbs>(
      {ceil_div(product.m * inner.out.stride / 4, kSumThreads), kSumThreads},
      SumParams{parts, product.m, product.n, inner.out.stride, product.bias, product.out});
}

/// One limb of a grouped product, but for its addresses. Its outputs are never activated.
Matmul of_one_limb(const Matmul& product) {
  Matmul inner = of_limbs(product);
  inner.m = product.m;
  inner.groups.tile_counter = nullptr;
  return inner;
}

/// The groups count tokens, so each limb has a product of its own. The high one adds the bias.
template <const MatmulKernel& Inner>
void multiply_each_limb(const Matmul& product, const MatmulConfig& config, Steps& steps) {
  Matmul inner = of_one_limb(product);
  const int64_t columns = inner.x.stride / 2;
  const int64_t rows = max_of<int64_t>(product.m, product.groups.unsorted.pairs);
  const LimbPlanes planes{steps.take<uint16_t>(kLimbs * product.m * columns),
                          columns,
                          product.m * columns,
                          kLimbs,
                          {Limb::high, Limb::middle, Limb::low}};
  auto* parts = steps.take<float>(kLimbs * rows * inner.out.stride);
  if (!steps.runs()) return;
  split_into_limbs(product, columns, planes, steps);
  for (int limb = 0; limb < kLimbs; ++limb) {
    inner.x.data = reinterpret_cast<const uint8_t*>(planes.data + limb * product.m * columns);
    inner.out.data = parts + limb * rows * inner.out.stride;
    inner.bias = limb == 0 ? product.bias : Bias{};
    Inner.launch(inner, config, nullptr, steps.queue());
  }
  steps.launch<add_limbs>({ceil_div(rows * inner.out.stride / 4, kSumThreads), kSumThreads},
                          SumParams{parts, rows, product.n, inner.out.stride, {}, product.out});
}

/// INT4's, NF4's and GGUF's values are rounded for the tensor cores, and so are codes less a
/// distant zero point. The prefill kernel also rounds 8-bit codes times their block scales.
bool is_exact_in_bfloat16(const Operand& w) {
  return !w.is_gguf() && !w.is<Int4>() && !w.is<Nf4>() && !w.zero_point.present();
}

template <const MatmulKernel& Inner>
MatmulKernel for_float32(const char* name) {
  return in_steps<multiply_limbs<Inner>>({
      .name = name,
      .purpose = "float32 activations are split exactly into bfloat16 limbs, for the tensor cores",
      .needs = Inner.needs,
      .row_alignment = Inner.row_alignment,
      .accepts =
          [](const Matmul& product, const Target& target) {
            return product.x.dtype == DType::float32 && is_exact_in_bfloat16(product.w) &&
                   !(&Inner == &kHopperPrefillW8A16 && product.w.block_scale.present()) &&
                   Inner.accepts(of_limbs(product), target);
          },
      .suits = [](const Matmul& product,
                  const Target& target) { return Inner.suits(of_limbs(product), target); },
      .choose = [](const Matmul& product,
                   const Target& target) { return Inner.choose(of_limbs(product), target); },
      .candidates =
          [](const Matmul& product, const Target& target) {
            return Inner.candidates(of_limbs(product), target);
          },
      .pass_tokens = [](const Matmul&, const MatmulConfig&,
                        const Target&) { return int64_t{kPassTokens}; },
  });
}

template <const MatmulKernel& Inner>
MatmulKernel for_grouped_float32(const char* name) {
  return in_steps<multiply_each_limb<Inner>>({
      .name = name,
      .needs = Inner.needs,
      .row_alignment = Inner.row_alignment,
      .accepts =
          [](const Matmul& product, const Target& target) {
            return product.x.dtype == DType::float32 && is_exact_in_bfloat16(product.w) &&
                   Inner.accepts(of_one_limb(product), target);
          },
      .suits = [](const Matmul& product,
                  const Target& target) { return Inner.suits(of_one_limb(product), target); },
      .choose = [](const Matmul& product,
                   const Target& target) { return Inner.choose(of_one_limb(product), target); },
  });
}

}  // namespace

void split_into_limbs(const Matmul& product, int64_t columns, const LimbPlanes& planes,
                      const Steps& steps) {
  const View x{
      product.x.data, DType::float32, {1, product.m, product.k}, {0, product.x.stride / 4, 1}};
  const Walk walk({1, product.m, columns});
  steps.launch<split_limbs>(walk.grid(), SplitParams{x, columns, planes, walk});
}

std::span<const MatmulKernel> float32_kernels() {
  static const std::array kernels{
      for_float32<kHopperPrefillW8A16>("hopper_prefill_w8a32"),
      for_float32<kHopperDecodeW8A16>("hopper_decode_w8a32"),
      for_float32<kMmaW8A16>("mma_w8a32"),
      for_float32<kHopperPrefillW4A16>("hopper_prefill_w4a32"),
      for_float32<kHopperDecodeW4A16>("hopper_decode_w4a32"),
      for_float32<kMmaW4A16>("mma_w4a32"),
      for_float32<kHopperPrefillWNA16>("hopper_prefill_wna32"),
      for_float32<kHopperDecodeWNA16>("hopper_decode_wna32"),
      for_float32<kMmaWNA16>("mma_wna32"),
  };
  return kernels;
}

std::span<const MatmulKernel> grouped_float32_kernels() {
  static const std::array kernels{
      for_grouped_float32<kHopperGroupedW8A16>("hopper_grouped_w8a32"),
      for_grouped_float32<kHopperGroupedDecodeW8A16>("hopper_grouped_decode_w8a32"),
      for_grouped_float32<kMmaGroupedW8A16>("mma_grouped_w8a32"),
      for_grouped_float32<kHopperGroupedW4A16>("hopper_grouped_w4a32"),
      for_grouped_float32<kHopperGroupedDecodeW4A16>("hopper_grouped_decode_w4a32"),
      for_grouped_float32<kMmaGroupedW4A16>("mma_grouped_w4a32"),
      for_grouped_float32<kMmaGroupedWNA16>("mma_grouped_wna32"),
  };
  return kernels;
}

}  // namespace tightbit::cuda
