// Choosing a kernel for `linear`, and the public functions around that choice.
#include "tightbit/linear.h"

#include <algorithm>
#include <cstdlib>

#include "ops/choice_cache.h"
#include "ops/config_text.h"
#include "ops/dispatch.h"
#include "ops/linear_call.h"
#include "ops/tuning.h"
#include "ops/validate.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

using ops::Choice;
using ops::kLinear;

/// A validated call, and where it runs.
class Planner {
 public:
  /// It settles whether the call's activations are quantized, where that was left open.
  Planner(ops::LinearCall& call, const Queue& queue)
      : call_(call), backend_(ops::backend_for(kLinear, queue.device.kind)), queue_(queue) {
    ops::settle_activations(call, backend_, queue.target);
  }
  Planner(ops::LinearCall& call, const Context& context)
      : Planner(call, ops::queue_for(kLinear, call.device, context)) {}

  /// The first kernel in the table that accepts and suits the product, or the `index`th of
  /// `choices`.
  [[nodiscard]] Choice choose(std::optional<int> index = std::nullopt) const {
    if (!index) return preferred();
    const std::vector<Choice> all = choices();
    require(*index >= 0 && *index < std::ssize(all), kLinear, "the choice must be from 0 to ",
            all.size() - 1, ", got ", *index);
    return all[*index];
  }

  /// Tuning changes neither the list nor its order.
  [[nodiscard]] std::vector<Choice> choices() const {
    const Choice first = preferred();
    std::vector<Choice> all{first};
    for (const MatmulKernel* kernel : backend_.matmul_kernels()) {
      if (!accepts(*kernel)) continue;
      for (const MatmulConfig& config : configs_of(*kernel)) {
        if (Choice{kernel, config} != first) all.push_back({kernel, config});
      }
    }
    return all;
  }

  /// The one of `choices` that the tuning table names. Some kernels fit their `tokens` to M, so
  /// that field need only be the nearest on offer.
  [[nodiscard]] std::optional<Choice> measured(const MatmulKernel& untuned) const {
    if (queue_.target.batch_invariant) return std::nullopt;
    const std::optional<Choice> entry = ops::find_tuning(call_.product, untuned, backend_, queue_);
    if (!entry || is_empty() || !accepts(*entry->kernel)) return std::nullopt;
    const auto distance = [&](const MatmulConfig& config) {
      return std::abs(int64_t{config.tokens} - entry->config.tokens);
    };
    std::optional<Choice> nearest;
    for (const MatmulConfig& config : configs_of(*entry->kernel)) {
      MatmulConfig wanted = entry->config;
      wanted.tokens = config.tokens;
      if (config == wanted && (!nearest || distance(config) < distance(nearest->config))) {
        nearest = {entry->kernel, config};
      }
    }
    return nearest;
  }

  /// What the tuning table names, or else the untuned choice.
  [[nodiscard]] Choice tuned(const LinearArguments& arguments,
                             const detail::LinearExtras& extras) const {
    std::optional<Choice>& choice = ops::cached_choice(arguments, extras, queue_);
    if (!choice) {
      const Choice untuned = preferred();
      choice = measured(*untuned.kernel).value_or(untuned);
    }
    return *choice;
  }

  [[nodiscard]] detail::LinearTuning tuning() const {
    const MatmulKernel& untuned = *preferred().kernel;
    detail::LinearTuning found{.slot = ops::tuning_slot(call_.product, untuned, backend_, queue_)};
    if (const std::optional<Choice> choice = measured(untuned)) {
      const std::vector<Choice> all = choices();
      found.choice = static_cast<int>(std::ranges::find(all, *choice) - all.begin());
    }
    return found;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Choice& choice) const {
    Arena counter;
    ops::run_linear(call_, choice, backend_, queue_, counter, /*execute=*/false);
    return counter.required_bytes();
  }

  void run(const Choice& choice, const Context& context, std::size_t workspace_bytes) const {
    ops::Validator(kLinear, call_.device).workspace(context, workspace_bytes);
    const detail::IeeeScope ieee;
    Arena arena(context.workspace);
    ops::run_linear(call_, choice, backend_, queue_, arena, /*execute=*/true);
  }

  [[nodiscard]] Explanation explain(const Choice& choice) const {
    const Matmul& product = call_.product;
    return {.kernel = choice.kernel->name,
            .target = backend_.architectures()[queue_.target.architecture].name,
            .configuration = ops::to_text(choice.config),
            .reason = join(product.x.dtype, ' ', Shape{1, product.m, product.k}, " by ",
                           product.w.dtype, ' ', Shape{1, product.n, product.k}, ": ",
                           is_empty() ? "there is nothing to multiply" : choice.kernel->purpose),
            .generic = choice.kernel->is_generic,
            .workspace_bytes = workspace_bytes(choice)};
  }

 private:
  [[nodiscard]] bool is_empty() const { return call_.product.is_empty(); }

  [[nodiscard]] bool accepts(const MatmulKernel& kernel) const {
    return ops::accepts(kernel, call_.product, queue_.target);
  }

  /// For a kernel that accepts the product.
  [[nodiscard]] std::vector<MatmulConfig> configs_of(const MatmulKernel& kernel) const {
    const MatmulConfig untuned = kernel.choose(call_.product, queue_.target);
    if (kernel.candidates == nullptr || is_empty()) return {untuned};
    std::vector<MatmulConfig> configs = kernel.candidates(call_.product, queue_.target);
    if (std::ranges::find(configs, untuned) == configs.end()) configs.push_back(untuned);
    return configs;
  }

  [[nodiscard]] Choice preferred() const {
    return ops::first_choice(backend_.matmul_kernels(), call_.product, queue_.target);
  }

  const ops::LinearCall& call_;
  const Backend& backend_;
  Queue queue_;
};

}  // namespace

bool ops::accepts(const MatmulKernel& kernel, const Matmul& product, const Target& target) {
  if (product.is_empty() && product.groups.count == 0) return kernel.is_generic;
  return target.features.include(kernel.needs) && kernel.accepts(product, target);
}

Choice ops::first_choice(std::span<const MatmulKernel* const> kernels, const Matmul& product,
                         const Target& target) {
  for (const MatmulKernel* kernel : kernels) {
    if (accepts(*kernel, product, target) &&
        (kernel->suits == nullptr || kernel->suits(product, target))) {
      return {kernel, kernel->choose(product, target)};
    }
  }
  throw std::logic_error("tightbit: the back end lacks a kernel that takes every product");
}

std::size_t detail::linear_workspace_bytes(const LinearArguments& arguments,
                                           const LinearExtras& extras, const Context& context) {
  ops::LinearCall call = ops::check_linear(arguments, extras);
  const Planner planner(call, context);
  return planner.workspace_bytes(planner.choose(extras.choice));
}

void detail::linear(const LinearArguments& arguments, const LinearExtras& extras,
                    const Context& context) {
  ops::LinearCall call = ops::check_linear(arguments, extras);
  const Planner planner(call, context);
  const Choice choice = planner.choose(extras.choice);
  planner.run(choice, context, planner.workspace_bytes(choice));
}

void detail::tuned_linear(const LinearArguments& arguments, const LinearExtras& extras,
                          Context context, const WorkspaceSource& workspace) {
  ops::LinearCall call = ops::check_linear(arguments, extras);
  const Planner planner(call, context);
  const Choice choice =
      extras.choice ? planner.choose(extras.choice) : planner.tuned(arguments, extras);
  const std::size_t bytes = planner.workspace_bytes(choice);
  if (bytes > 0) context.workspace = workspace(bytes);
  planner.run(choice, context, bytes);
}

detail::LinearTuning detail::linear_tuning(const LinearArguments& arguments,
                                           const Context& context) {
  ops::LinearCall call = ops::check_linear(arguments, {});
  return Planner(call, context).tuning();
}

std::vector<Explanation> detail::linear_choices(const LinearArguments& arguments,
                                                const Context& context) {
  ops::LinearCall call = ops::check_linear(arguments, {});
  const Planner planner(call, context);
  std::vector<Explanation> all;
  for (const Choice& choice : planner.choices()) all.push_back(planner.explain(choice));
  return all;
}

Explanation detail::explain_on(std::string_view target, const LinearArguments& arguments) {
  ops::LinearCall call = ops::check_linear(arguments, {});
  const Queue queue = ops::queue_on(kLinear, target);
  const Backend& backend = ops::backend_for(kLinear, queue.device.kind);
  Matmul& product = call.product;
  const Format* activations = product.x.is_quantized() ? &formats()[product.x.format] : nullptr;
  product.weight_is_packed = true;
  const auto* packed = std::get_if<PackedView>(&arguments.w);
  const PackedLayout layout =
      packed != nullptr ? packed->layout : packed_layout(std::get<QuantizedView>(arguments.w));
  // The weights of real models have the narrowest safe type.
  product.w.safe_type = backend.narrowest_type(queue.target);
  product.w.order =
      backend.packed_orders()[backend.choose_order(layout, activations, product.w.safe_type)];
  const Planner planner(call, queue);
  return planner.explain(planner.choose());
}

std::size_t linear_workspace_bytes(const LinearArguments& arguments, const Context& context) {
  return detail::linear_workspace_bytes(arguments, {}, context);
}

void linear(const LinearArguments& arguments, const Context& context) {
  detail::linear(arguments, {}, context);
}

Explanation explain(const LinearArguments& arguments, const Context& context) {
  ops::LinearCall call = ops::check_linear(arguments, {});
  const Planner planner(call, context);
  return planner.explain(planner.choose());
}

}  // namespace tightbit
