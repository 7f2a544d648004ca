// Many tokens by any weight that no scheme takes. Each panel of channels is expanded into the
// workspace, and goes through the prefill kernel as 16-bit floats.
//
//   bfloat16 x   The weight's values are rounded to that type.
//   float16 x    The same, once each row is divided by a power of two that brings it into range.
//                If a value then falls among the subnormals, `gemv` computes those channels again.
//   float32 x    Both operands are split into bfloat16 limbs. The six products of limbs that matter
//                lie side by side along K, the smallest first.
#include "cuda/kernels.h"
#include "cuda/matmul/generic/expand.cuh"
#include "cuda/matmul/generic/limbs.cuh"
#include "cuda/matmul/sm90/prefill/mixed_input.cuh"

namespace tightbit::cuda {
namespace {

/// They bound the workspace.
constexpr int64_t kPanelBytes = int64_t{128} << 20;
constexpr int64_t kFloat32PassTokens = 2048;

constexpr MatmulKernel kDense = prefill::describe<Scheme::w16a16>("", "");

struct Params {
  Matmul product;
  int64_t first_channel;
  int64_t channels;
  /// Unless x is float32, there is one plane, of x's type.
  LimbPlanes planes;
  /// What each channel's accumulators are multiplied by.
  float* factors;
  /// For each 16 channels of the product, whether float16 lost precision.
  uint8_t* underflows;
};

/// It brings the largest of a warp's values to the last binade but one of float16.
TB_DEVICE float normalizer_for(float largest) {
  return E8m0::decode(__reduce_max_sync(kAllLanes, E8m0::encode(largest))) / 0x1p14F;
}

/// A CTA has 16 channels, and a warp writes one. For float16 a row's normalizer follows from its
/// first columns. Only if a value is then out of range, a second pass takes that of the whole row.
__global__ void __launch_bounds__(kExpandingThreads, 2)
    expand_panel(const __grid_constant__ Params p) {
  constexpr float kHeadroom = 2.0F;
  constexpr float kLeastNormal = 0x1p-14F;
  constexpr float kLeastNormalizer = 0x1p-100F;
  extern __shared__ __align__(16) ExpandedTile shared[];
  const Matmul& product = p.product;
  const DType dtype = product.x.dtype;
  const int first_channel = static_cast<int>(p.first_channel) + blockIdx.x * kWarpRows;
  const int warp = threadIdx.x / kWarpSize;
  const int64_t row = blockIdx.x * kWarpRows + warp;
  const int columns = round_up(static_cast<int>(product.k), kFragmentK);
  ptx::wait_and_launch_dependents();

  float largest = kLeastNormalizer;
  float normalizer = 1.0F;
  bool underflows = false;
#pragma unroll 1
  for (bool guesses = dtype == DType::float16;; guesses = false) {
    underflows = false;
#pragma unroll 1
    for (int first = 0; first < columns; first += kExpandedColumns) {
      TileExpander(product, first_channel, shared[0]).expand(first);
      const int end = row < p.channels ? min(kExpandedColumns, columns - first) : 0;
      const auto for_each_chunk = [&](const auto& body) {
#pragma unroll 2
        for (int column = lane_index() * kChunk; column < end; column += kWarpSize * kChunk) {
          float values[kChunk];
          memcpy(values, __builtin_assume_aligned(&shared[0][warp][column], 16), sizeof(values));
          body(first + column, values);
        }
      };
      if (guesses) {
        for_each_chunk([&](int /*column*/, const float (&values)[kChunk]) {
#pragma unroll
          for (const float value : values)
            largest = is_finite(value) ? fmaxf(largest, fabsf(value)) : largest;
        });
        if (first == 0) normalizer = normalizer_for(largest) * kHeadroom;
      }
      const float inverse = 1.0F / normalizer;
      for_each_chunk([&](int column, float (&values)[kChunk]) {
        auto* to =
            reinterpret_cast<Chunk<uint16_t>*>(p.planes.data + row * p.planes.row_stride + column);
        if (dtype == DType::float32) {
          p.planes.store(row, column, values);
        } else if (dtype == DType::bfloat16) {
          *to = narrow<BFloat16>(values);
        } else {
#pragma unroll
          for (float& value : values) {
            underflows |= value != 0.0F && fabsf(value * inverse) < kLeastNormal;
            value *= inverse;
          }
          *to = narrow<Float16>(values);
        }
      });
    }
    underflows =
        __syncthreads_or(underflows || (guesses && largest / normalizer > Float16::kMax)) != 0;
    if (!guesses || !underflows) break;
    normalizer = normalizer_for(largest);
  }
  if (threadIdx.x == 0) p.underflows[first_channel / kWarpRows] = underflows;
  if (lane_index() == 0 && row < p.channels)
    p.factors[row] = product.w.factor(p.first_channel + row) * normalizer;
}

Dequantize blocks_to_panel(const Params& p) {
  const Operand& w = p.product.w;
  const Shape bytes{1, p.channels, w.row_bytes(p.product.k)};
  const Shape values{1, p.channels, p.product.k};
  return {w.format,
          {w.data + p.first_channel * w.stride, DType::uint8, bytes, {0, w.stride, 1}},
          {p.planes.data, DType::bfloat16, values, {0, p.planes.row_stride, 1}}};
}

/// The product of the first panel, but for its addresses.
Matmul of_panel(Matmul product) {
  if (product.x.dtype == DType::float32) {
    product.m = min_of(product.m, kFloat32PassTokens);
    product.k = LimbPlanes::kMost * round_up(product.k, kFragmentK);
    product.x.stride = 2 * product.k;
  }
  if (product.x.dtype != DType::float16) product.x.dtype = DType::bfloat16;
  product.w = {.dtype = product.x.dtype, .stride = 2 * round_up(product.k, kFragmentK)};
  product.weight_is_packed = false;
  const int64_t panels = ceil_div(product.n * product.w.stride, kPanelBytes);
  product.n = min_of(product.n, round_up(ceil_div(product.n, panels), 2 * prefill::kRows));
  return product;
}

void expand_and_multiply(const Matmul& product, const MatmulConfig& config, Steps& steps) {
  using enum Limb;
  const int64_t columns = round_up(product.k, kFragmentK);
  Matmul panel = of_panel(product);
  const int64_t row_stride = panel.w.stride / 2;
  if (product.x.dtype == DType::float32) {
    const LimbPlanes of_x{steps.take<uint16_t>(product.m * row_stride),
                          row_stride,
                          columns,
                          LimbPlanes::kMost,
                          {low, finite_high, middle, middle, finite_high, high}};
    split_into_limbs(product, columns, of_x, steps);
    panel.x.data = reinterpret_cast<const uint8_t*>(of_x.data);
  }
  Params params{.product = product,
                .planes = {steps.take<uint16_t>(panel.n * row_stride),
                           row_stride,
                           columns,
                           LimbPlanes::kMost,
                           {finite_high, low, middle, finite_high, middle, high}},
                .factors = steps.take<float>(panel.n),
                .underflows = steps.take<uint8_t>(ceil_div(product.n, kWarpRows))};
  panel.w.data = reinterpret_cast<const uint8_t*>(params.planes.data);
  // `dequantize` is nearly twice as fast, where the epilogue has no scale to apply.
  const bool dequantizes = product.w.is_gguf() && product.w.order.is_row_major() &&
                           !product.w.global_scale.present() && product.x.dtype == DType::bfloat16;
  if (!dequantizes)
    panel.w.row_scale = {View::matrix(params.factors, DType::float32, panel.n, 1), Block::row()};

  const int64_t height = panel.n;
  for (int64_t first = 0; first < product.n; first += height) {
    params.first_channel = first;
    params.channels = panel.n = min_of(height, product.n - first);
    if (!dequantizes) {
      steps.launch<expand_panel>(
          {ceil_div(panel.n, kWarpRows), kExpandingThreads, sizeof(ExpandedTile)}, params);
    } else if (steps.runs()) {
      dequantize_gguf(blocks_to_panel(params), steps.queue());
    }
    panel.out.data = static_cast<std::byte*>(product.out.data) + first * size_of(product.out.dtype);
    panel.bias = product.bias;
    panel.bias.skip(first * product.bias.stride);
    steps.multiply(kDense, panel, config);
  }
  if (product.x.dtype == DType::float16 && steps.runs())
    launch_gemv(product, params.underflows, steps.queue());
}

}  // namespace

constinit const MatmulKernel kHopperExpanded = in_steps<expand_and_multiply>({
    .name = "hopper_expanded",
    .purpose = "panels of the weight are expanded to 16-bit floats, for the tensor cores",
    .needs = kDense.needs,
    .row_alignment = kTensorMapAlignment,
    .takes_any_weight_rows = true,
    .widen_activations_to = DType::bfloat16,
    .folds_activation_scales = true,
    .accepts =
        [](const Matmul& product, const Target&) {
          return may_expand(product) && has_32_bit_extents(of_panel(product));
        },
    // Up to here, `gemv` is faster.
    .suits =
        [](const Matmul& product, const Target& target) {
          return target.batch_invariant ||
                 product.m > (product.x.dtype == DType::float32 ? 64 : 32);
        },
    .choose = [](const Matmul& product,
                 const Target& target) { return kDense.choose(of_panel(product), target); },
    .candidates = [](const Matmul& product,
                     const Target& target) { return kDense.candidates(of_panel(product), target); },
    .pass_tokens =
        [](const Matmul& product, const MatmulConfig&, const Target&) {
          return product.x.dtype == DType::float32 ? kFloat32PassTokens : int64_t{1} << 30;
        },
});

}  // namespace tightbit::cuda
