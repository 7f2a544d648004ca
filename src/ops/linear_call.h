// One call of `linear`, from its arguments to its kernel.
#pragma once

#include <optional>

#include "backend/backend.h"
#include "tightbit/detail/extras.h"

namespace tightbit::ops {

inline constexpr const char* kLinear = "linear";

/// Validated arguments. `product` has all but the addresses and strides of its operands' codes,
/// which depend on what the chosen kernel needs copied.
struct LinearCall {
  Device device;
  Matmul product;
  /// Floats, or codes if the activations came quantized.
  View x;
  /// In place of `x`, if the activations came in one of GGUF's formats. They become float32 first.
  std::optional<QuantizedView> x_blocks;
  /// Set, with its block, if `x` is to be quantized first.
  std::optional<ActivationRounding> quantization;
  /// The codes of a weight that is not packed.
  View w;
  std::optional<View> weight_sums;
};

LinearCall check_linear(const LinearArguments& arguments, const detail::LinearExtras& extras,
                        const char* op = kLinear);

/// For a call that has left it open whether its activations are quantized: has them so if it pays.
/// Under batch invariance, no dynamic scale then covers several rows.
void settle_activations(LinearCall& call, const Backend& backend, const Target& target);

/// Gives the operand the format and the tables of `q`, sorting its scale into a block or row scale.
void set_tables(Operand& operand, const QuantizedView& q);

struct Choice {
  const MatmulKernel* kernel = nullptr;
  MatmulConfig config;

  bool operator==(const Choice&) const = default;
};

/// Only a generic kernel sees an empty dense product.
bool accepts(const MatmulKernel& kernel, const Matmul& product, const Target& target);

/// The first kernel that accepts and suits the product, in its untuned configuration.
Choice first_choice(std::span<const MatmulKernel* const> kernels, const Matmul& product,
                    const Target& target);

/// Prepares the operands in `arena` and runs the kernel. Unless `execute` is set, it only takes
/// from the arena.
void run_linear(const LinearCall& call, const Choice& choice, const Backend& backend,
                const Queue& queue, Arena& arena, bool execute);

}  // namespace tightbit::ops
