// The matmul kernels: three kinds of arithmetic, each in a decode and a prefill form.
#include "cpu/matmul/table.h"

#include <array>

#include "cpu/isa/levels.h"
#include "cpu/matmul/plan.h"
#include "reference/kernels.h"

namespace tightbit::cpu {
namespace {

enum class Form : uint8_t { decode, prefill };

/// The sums of a block of this many tokens stay in the second-level cache.
constexpr int kMaxBlockTokens = 512;

struct Int8Products {
  static constexpr Arithmetic Kernels::* kArithmetic = &Kernels::int8;
  static constexpr std::optional<DType> kWidenTo{};

  static bool takes(const Matmul& product) {
    if (product.has_integer_sums()) return product.k <= Matmul::kMaxInt32Depth;
    return product.x.is<Int8>() && !product.has_x_zero_points();
  }
};

struct Fp32Products {
  static constexpr Arithmetic Kernels::* kArithmetic = &Kernels::fp32;
  static constexpr std::optional<DType> kWidenTo = DType::bfloat16;

  /// bf16 holds the code values of every format that has a vector codec.
  static bool takes(const Matmul& product) {
    const Operand& x = product.x;
    if (!x.is_quantized()) return true;
    return !product.has_integer_sums() &&
           kernels_at(0).of(DType::bfloat16).codecs[x.format].dequantize != nullptr;
  }
};

struct Bf16Products {
  static constexpr Arithmetic Kernels::* kArithmetic = &Kernels::bf16;
  static constexpr std::optional<DType> kWidenTo = DType::bfloat16;

  /// A code less its zero point may not fit bf16.
  static bool takes(const Matmul& product) {
    return Fp32Products::takes(product) && !product.has_zero_points() &&
           (product.x.is_quantized() || product.x.dtype == DType::bfloat16);
  }
};

template <class Products, Form kForm>
struct Entry {
  static const ProductKernels& loops(const Matmul& product, const Target& target) {
    const Arithmetic& table = kernels_at(target.level).*Products::kArithmetic;
    return (tiles_take_zero_points(product) ? table.with_zero_points
                                            : table.symmetric)[product.w.format];
  }

  static bool accepts(const Matmul& product, const Target& target) {
    const ProductKernels& kernels = loops(product, target);
    if (kernels.expand == nullptr || !Products::takes(product)) return false;
    if (segment_columns(product, kernels.run_values) != kernels.run_values) return false;
    // Each further tile decodes the weights again, which only one step to a run makes cheap.
    const int tiles = kernels.step_values == kernels.run_values ? 4 : 1;
    return kForm == Form::prefill || product.m <= tiles * kernels.direct.max_tokens;
  }

  /// Blocks of equal size, and more of them if there are too few groups to go round the threads.
  static MatmulConfig choose(const Matmul& product, const Target& target) {
    constexpr int kMinBlockTokens = 8 * kMaxTileTokens;
    const int64_t to_share = ceil_div(target.processors, ceil_div(product.n, kGroupChannels));
    const int64_t blocks =
        max_of(ceil_div(product.m, kMaxBlockTokens), min_of(to_share, product.m / kMinBlockTokens));
    return {.tokens = static_cast<int>(ceil_div(product.m, blocks)), .channels = kGroupChannels};
  }

  static Plan plan_for(const Matmul& product, const MatmulConfig& config, const Target& target) {
    return {product,       kernels_at(target.level), loops(product, target), kForm == Form::prefill,
            config.tokens, target.processors};
  }

  static int64_t scratch_bytes(const Matmul& product, const MatmulConfig& config,
                               const Target& target) {
    return scratch_bytes_of(plan_for(product, config, target));
  }

  static void launch(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                     const Queue& queue) {
    run(plan_for(product, config, queue.target), scratch, *queue.executor);
  }

  static constexpr MatmulKernel describe(const char* name, const char* purpose) {
    return {.name = name,
            .purpose = purpose,
            .widen_activations_to = Products::kWidenTo,
            .accepts = accepts,
            .choose = choose,
            .scratch_bytes = scratch_bytes,
            .launch = launch};
  }
};

constexpr MatmulKernel kInt8Decode = Entry<Int8Products, Form::decode>::describe(
    "cpu_int8_decode", "few tokens, so the weight streams once through integer dot products");
constexpr MatmulKernel kInt8Prefill = Entry<Int8Products, Form::prefill>::describe(
    "cpu_int8_prefill",
    "many tokens share each cached chunk of the weight, on integer dot products");
constexpr MatmulKernel kBf16Decode = Entry<Bf16Products, Form::decode>::describe(
    "cpu_bf16_decode", "few tokens, so the weight is decoded in registers, for BF16 dot products");
constexpr MatmulKernel kBf16Prefill = Entry<Bf16Products, Form::prefill>::describe(
    "cpu_bf16_prefill",
    "many tokens share each chunk of the weight, expanded for BF16 dot products");
constexpr MatmulKernel kFp32Decode = Entry<Fp32Products, Form::decode>::describe(
    "cpu_fp32_decode", "few tokens, so the weight is decoded in registers, to fp32");
constexpr MatmulKernel kFp32Prefill = Entry<Fp32Products, Form::prefill>::describe(
    "cpu_fp32_prefill", "many tokens share each chunk of the weight, expanded to fp32");

constexpr std::array kKernels{&kInt8Decode, &kInt8Prefill, &kBf16Decode,       &kBf16Prefill,
                              &kFp32Decode, &kFp32Prefill, &reference::kMatmul};

}  // namespace

std::span<const MatmulKernel* const> matmul_kernels() { return kKernels; }

}  // namespace tightbit::cpu
