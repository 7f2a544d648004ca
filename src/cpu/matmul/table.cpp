// The matmul kernels: three kinds of arithmetic, each in a decode and a prefill form, and one that
// takes a float token through the integer decode form.
#include <array>
#include <bit>

#include "backend/cpu_tokens.h"
#include "cpu/backend.h"
#include "cpu/isa/targets.h"
#include "cpu/matmul/codes_plan.h"
#include "cpu/matmul/driver.h"
#include "cpu/matmul/gguf_plan.h"
#include "reference/kernels.h"

namespace tightbit::cpu {
namespace {

enum class Form : uint8_t { decode, prefill };

/// A configuration's `tokens` is the most that a work tile has: a power of two, so that it means
/// the same for each M that is tuned together.
constexpr int kMinWorkTokens = 32;
constexpr int kMaxWorkTokens = 2048;

int one_tile(const Matmul& product, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(min_of<int64_t>(product.m, limit))));
}

/// Smaller work tiles if there are too few groups to go round the threads.
MatmulConfig choose(const Matmul& product, const Target& target) {
  const int64_t groups = ceil_div(product.n, kGroupChannels);
  int tokens = one_tile(product, kUsualWorkTokens);
  while (tokens > 2 * kMinWorkTokens && groups * ceil_div(product.m, tokens) < target.processors)
    tokens /= 2;
  return {.tokens = tokens, .channels = kGroupChannels};
}

/// A larger work tile expands the weight less often. A smaller one keeps its activations and
/// accumulators in a nearer cache, and shares the work more evenly.
std::vector<MatmulConfig> candidates(const Matmul& product, const Target& /*target*/) {
  std::vector<MatmulConfig> all;
  for (int tokens = one_tile(product, kMaxWorkTokens); all.empty() || tokens >= kMinWorkTokens;
       tokens /= 2) {
    all.push_back({.tokens = tokens, .channels = kGroupChannels});
  }
  return all;
}

/// Prepared activations take up to 7 bytes each, so a pass has an eighth of the operands' rows, or
/// else what the threads need to have a work tile each.
int64_t pass_tokens(const Matmul& product, const MatmulConfig& config, const Target& target) {
  const uint64_t blocks = ceil_div(target.processors, ceil_div(product.n, kGroupChannels));
  const uint64_t share = max_of<int64_t>((product.m + product.n) / 8, kUsualWorkTokens);
  return static_cast<int64_t>(max_of(std::bit_floor(share), std::bit_ceil(blocks) * config.tokens));
}

struct Int8Products {
  static const Arithmetic& arithmetic(const InstructionSet& set) { return *set.int8; }
  static constexpr auto kGguf = &GgufProducts::int8;
  static constexpr std::optional<DType> kWidenTo{};

  static bool takes(const Matmul& product) {
    if (product.has_integer_sums()) return product.k <= Matmul::kMaxInt32K;
    return product.x.is<Int8>() && !product.has_x_zero_points();
  }
};

struct Fp32Products {
  static const Arithmetic& arithmetic(const InstructionSet& set) { return set.kernels->fp32; }
  static constexpr auto kGguf = &GgufProducts::fp32;
  static constexpr std::optional<DType> kWidenTo = DType::bfloat16;

  /// bf16 holds the code values of every format that has a vector codec.
  static bool takes(const Matmul& product) {
    const Operand& x = product.x;
    if (!x.is_quantized()) return true;
    return !product.has_integer_sums() &&
           kernels_for({}).of(DType::bfloat16).codecs[x.format].dequantize != nullptr;
  }
};

struct Bf16Products {
  static const Arithmetic& arithmetic(const InstructionSet& set) { return set.kernels->bf16; }
  static constexpr auto kGguf = &GgufProducts::bf16;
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
    const Arithmetic& table = Products::arithmetic(instruction_set(target));
    return (microkernels_take_zero_points(product) ? table.with_zero_points
                                                   : table.symmetric)[product.w.format];
  }

  /// Null on a target that lacks the arithmetic.
  static const GgufKernels* gguf_loops(const Matmul& product, const Target& target) {
    const GgufArithmetic* table = instruction_set(target).gguf_products.*Products::kGguf;
    return table == nullptr ? nullptr : &table->formats[product.w.format];
  }

  /// The most tokens that the decode form suits, or zero if there are no loops for the product.
  static int decode_tokens(const Matmul& product, const Target& target) {
    if (product.w.is_gguf()) {
      const GgufKernels* kernels = gguf_loops(product, target);
      const bool fits =
          kernels != nullptr && (kernels->folds || scales_whole_sub_blocks(product.x));
      return fits ? kernels->direct.max_tokens : 0;
    }
    const ProductKernels& kernels = loops(product, target);
    if (kernels.expand == nullptr) return 0;
    if (segment_columns(product, kernels.run_values) != kernels.run_values) return 0;
    return kernels.direct_tiles * kernels.direct.max_tokens;
  }

  static bool accepts(const Matmul& product, const Target& target) {
    const int tokens = decode_tokens(product, target);
    if (tokens == 0 || !Products::takes(product)) return false;
    return kForm == Form::prefill || product.m <= max_of(tokens, kMaxDecodeTokens);
  }

  static bool suits(const Matmul& product, const Target& target) {
    // The two forms add floats in different orders.
    if (kForm == Form::decode && target.batch_invariant && !product.has_integer_sums())
      return false;
    if (std::is_same_v<Products, Bf16Products> && processor().has_slow_bf16_dots) {
      // All that they still save is the decoding of FP8 to fp32, where that counts.
      const Operand& w = product.w;
      const bool is_fp8 = !w.is_gguf() && code_bits(w.format) == 8 && !w.is<Int8>();
      if (kForm == Form::prefill || !is_fp8) return false;
    }
    return kForm == Form::prefill || product.m <= decode_tokens(product, target);
  }

  /// The work tiles have equal numbers of tokens.
  template <class Visitor>
  static auto visit_plan(const Matmul& product, const MatmulConfig& config, const Target& target,
                         const Visitor& visitor, const LimbToken* limb_token = nullptr) {
    const auto tokens = static_cast<int>(ceil_div(product.m, ceil_div(product.m, config.tokens)));
    Partition partition(product, kernels_for(target), kForm == Form::prefill, tokens,
                        target.processors);
    partition.limb_token = limb_token;
    if (product.w.is_gguf()) return visitor(GgufPlan(partition, *gguf_loops(product, target)));
    return visitor(CodesPlan(partition, loops(product, target)));
  }

  static int64_t scratch_bytes(const Matmul& product, const MatmulConfig& config,
                               const Target& target) {
    return visit_plan(product, config, target,
                      [](const auto& plan) { return scratch_bytes_of(plan); });
  }

  static void launch(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                     const Queue& queue) {
    visit_plan(product, config, queue.target,
               [&](const auto& plan) { run(plan, scratch, *queue.executor); });
  }

  static constexpr MatmulKernel describe(const char* name, const char* purpose) {
    return {.name = name,
            .purpose = purpose,
            .widen_activations_to = Products::kWidenTo,
            .accepts = accepts,
            .suits = suits,
            .choose = choose,
            .candidates = candidates,
            .pass_tokens = pass_tokens,
            .scratch_bytes = scratch_bytes,
            .launch = launch};
  }
};

/// Its scratch holds a LimbToken, and then what the product of the limbs needs.
struct LimbEntry {
  using Limbs = Entry<Int8Products, Form::decode>;
  using Floats = Entry<Fp32Products, Form::decode>;
  /// With more outliers than one in this many columns, decoding all the weights to fp32 is faster.
  static constexpr int kColumnsPerOutlier = 7;
  static constexpr MatmulConfig kConfig{.tokens = kLimbs, .channels = kGroupChannels};

  static bool accepts(const Matmul& product, const Target& target) {
    const Operand& x = product.x;
    if (product.m != 1 || x.is_quantized() || kernels_for(target).of(x.dtype).to_limbs == nullptr)
      return false;
    if (product.w.is_gguf()) return Limbs::gguf_loops(product, target)->add_outlier != nullptr;
    return Limbs::loops(product, target).add_outlier != nullptr &&
           Limbs::decode_tokens(product, target) > 0;
  }

  static int64_t scratch_bytes(const Matmul& product, const MatmulConfig& config,
                               const Target& target) {
    Arena counter;
    const LimbToken token(product, counter);
    const int64_t for_limbs = Limbs::visit_plan(
        token.limbs(), kConfig, target, [](const auto& plan) { return scratch_bytes_of(plan); },
        &token);
    return max_of(static_cast<int64_t>(counter.required_bytes()) + for_limbs,
                  Floats::scratch_bytes(product, config, target));
  }

  static void launch(const Matmul& product, const MatmulConfig& config, std::byte* scratch,
                     const Queue& queue) {
    const std::size_t bytes = bytes_of<LimbToken>(product);
    Arena arena({scratch, bytes});
    const LimbToken token(product, arena);
    if (token.fill(kernels_for(queue.target)) * kColumnsPerOutlier > product.k)
      return Floats::launch(product, config, scratch, queue);
    Limbs::visit_plan(
        token.limbs(), kConfig, queue.target,
        [&](const auto& plan) { run(plan, scratch + bytes, *queue.executor); }, &token);
  }
};

constexpr MatmulKernel kLimbDecode{
    .name = "cpu_limb_decode",
    .purpose = "one token is split exactly into high and low INT8 limbs, for integer dot products",
    .accepts = LimbEntry::accepts,
    .suits = [](const Matmul&, const Target& target) { return !target.batch_invariant; },
    .choose = choose,
    .scratch_bytes = LimbEntry::scratch_bytes,
    .launch = LimbEntry::launch};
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

constexpr std::array kKernels{&kInt8Decode,  &kInt8Prefill, &kLimbDecode,  &kBf16Decode,
                              &kBf16Prefill, &kFp32Decode,  &kFp32Prefill, &reference::kMatmul};

}  // namespace

std::span<const MatmulKernel* const> CpuBackend::matmul_kernels() const { return kKernels; }

}  // namespace tightbit::cpu
