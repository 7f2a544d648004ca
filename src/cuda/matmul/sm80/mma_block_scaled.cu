// NVFP4 or MX by the same format, on sm_120's block-scaled tensor cores.
//
// To the mainloop this is W8A8 on the bytes of the codes, with a word of scales for each row and
// step. Whatever layout an operand's scales have, a kernel before it puts them in that one.
#include "cuda/matmul/common/steps.h"
#include "cuda/matmul/sm80/kernel.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kThreads = 256;

struct WordParams {
  ScaleTable scales;
  int64_t rows;
  int64_t row_blocks;
  /// The blocks in one step of 32 bytes.
  int step_blocks;
  int64_t words;
  /// [K tile][row][step]
  uint32_t* out;
  /// A copy of NVFP4's codes, which take the signs of their scales. Null for the other formats.
  uint8_t* codes;
  int64_t stride;
};

__global__ void __launch_bounds__(kThreads)
    gather_scale_words(const __grid_constant__ WordParams p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::wait_and_launch_dependents();
  if (index >= p.words) return;
  const int64_t k_tile = index / kSteps / p.rows;
  const int64_t row = index / kSteps - k_tile * p.rows;
  const int64_t first = (k_tile * kSteps + index % kSteps) * p.step_blocks;
  uint32_t word = 0;
  for (int i = 0; i < p.step_blocks && first + i < p.row_blocks; ++i) {
    uint32_t scale = *static_cast<const uint8_t*>(p.scales.address({0, row, first + i}));
    if (p.codes != nullptr && scale > 0x7F) {
      reinterpret_cast<uint64_t*>(p.codes + row * p.stride)[first + i] ^= 0x8888888888888888ULL;
      scale &= 0x7F;
    }
    word |= scale << (8 * i);
  }
  p.out[index] = word;
}

Matmul of_bytes(Matmul product) {
  product.k = product.w.row_bytes(product.k);
  product.x.block_scale = product.w.block_scale = {};
  product.weight_is_packed = false;
  return product;
}

/// Leaves the operand's codes row-major, and returns its words of scales.
const uint32_t* prepare(Operand& operand, int64_t rows, int64_t columns, Steps& steps) {
  const int64_t bytes = operand.row_bytes(columns);
  const int64_t block = operand.block_scale.block_columns;
  WordParams params{.scales = operand.block_scale,
                    .rows = rows,
                    .row_blocks = columns / block,
                    .step_blocks = static_cast<int>(kStepBytes / operand.row_bytes(block)),
                    .words = ceil_div(bytes, kRowBytes) * rows * kSteps};
  params.out = steps.take<uint32_t>(params.words);
  const bool is_in_fragments = operand.order.fragments != Fragments::none;
  if (is_in_fragments || operand.is<Nvfp4>()) {
    const int64_t stride = round_up(bytes, mma::kPieceBytes);
    auto* codes = steps.take<uint8_t>(rows * stride);
    const MutableView to{codes, DType::uint8, {1, rows, bytes}, {0, stride, 1}};
    if (steps.runs() && is_in_fragments) {
      unpack_fragments({to, const_cast<uint8_t*>(operand.data), operand.order, operand.format},
                       steps.queue());
    } else if (steps.runs()) {
      copy({operand.data, DType::uint8, to.shape, {0, operand.stride, 1}}, to, steps.queue());
    }
    operand.data = codes;
    operand.stride = params.stride = stride;
    if (operand.is<Nvfp4>()) params.codes = codes;
  }
  steps.launch<gather_scale_words>({ceil_div(params.words, kThreads), kThreads}, params);
  return params.out;
}

void prepare_and_multiply(const Matmul& given, const MatmulConfig& config, Steps& steps) {
  Matmul product = given;
  const uint32_t* of_x = prepare(product.x, given.m, given.k, steps);
  const uint32_t* of_w = prepare(product.w, given.n, given.k, steps);
  product = of_bytes(product);
  const Target& target = steps.queue().target;
  auto* scratch = steps.take<std::byte>(mma::scratch_bytes(Scheme::w8a8, product, config, target));
  if (!steps.runs()) return;
  mma::Params params = mma::params_of(Scheme::w8a8, product, config, scratch, target);
  params.scale_words = {of_x, of_w};
  visit_format(product.w.format, mma::BlockScaledFormats{}, [&]<class F>(F) {
    mma::launch_tiles<MmaTraits<Scheme::w8a8, F, false>>(params, steps.queue());
  });
}

bool accepts(const Matmul& product, const Target& target) {
  // A Hopper that is held to these features runs the instruction's twin.
  const bool has_code = target.capability / 10 == 12 ||
                        (target.capability <= 90 && !target.features.has(Feature::wgmma));
  return has_code && !target.batch_invariant && has_32_bit_extents(product) &&
         product.x.format == product.w.format && product.x.block_scale.present() &&
         product.w.block_scale.present() && is_among(product.w.format, mma::BlockScaledFormats{});
}

}  // namespace

constinit const MatmulKernel kMmaBlockScaled = in_steps<prepare_and_multiply>({
    .name = "mma_block_scaled",
    .purpose = "multiplies the codes and their block scales on the tensor cores",
    .needs = {Feature::fp8_mma, Feature::pdl},
    .row_alignment = mma::kPieceBytes,
    .accepts = accepts,
    // It has never met its hardware. The tuner takes it only after finding it right, and faster.
    .suits = [](const Matmul&, const Target&) { return false; },
    .choose =
        [](const Matmul& product, const Target& target) {
          return mma::fastest(Scheme::w8a8, of_bytes(product), target).config;
        },
    .candidates =
        [](const Matmul& product, const Target& target) {
          return mma::candidates(Scheme::w8a8, of_bytes(product), target);
        },
});

}  // namespace tightbit::cuda
