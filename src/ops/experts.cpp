// `grouped_linear` and `moe`. backend/experts.h has the steps of the latter.
#include "tightbit/experts.h"

#include <cmath>

#include "backend/experts.h"
#include "ops/dispatch.h"
#include "ops/grouped.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

using ops::GroupedProduct;
using ops::Validator;

constexpr const char* kGroupedLinear = "grouped_linear";
constexpr const char* kMoe = "moe";

GroupedProduct check_grouped_linear(const GroupedLinearArguments& arguments) {
  const Validator check(kGroupedLinear, arguments.out.device);
  const Shape w = ops::check_stack(check, "w", arguments.experts);
  const Indexes ends = ops::check_indexes(check, "offsets", arguments.offsets);
  check.require(arguments.offsets.shape.columns == w.batch,
                "offsets must have one element for each of the ", w.batch, " experts, got ",
                arguments.offsets.shape.columns);
  return {check, arguments.x, arguments.experts, ends, arguments.out, arguments.x.shape.rows};
}

void check_offsets(const View& offsets, int64_t rows) {
  int64_t start = 0;
  for (int64_t group = 0; group < offsets.shape.columns; ++group) {
    const int64_t end = load_index(offsets.data, offsets.dtype, group * offsets.strides.column);
    require(end >= start && end <= rows, kGroupedLinear, "offsets[", group, "] must be from ",
            start, " to the ", rows, " rows of x, got ", end);
    start = end;
  }
}

void check_activation(const Validator& check, const Activation& activation) {
  check.require(activation.function <= Activation::Function::relu2 &&
                    activation.gate <= Activation::Gate::none,
                "the activation must have a known function and gate");
  check.require(
      activation.limit > 0 && std::isfinite(activation.alpha) &&
          std::isfinite(activation.up_offset),
      "the activation must have a positive limit, and a finite alpha and up_offset, got limit ",
      activation.limit, ", alpha ", activation.alpha, " and up_offset ", activation.up_offset);
}

void check_moe(const Validator& check, const MoeArguments& arguments) {
  const Shape first = ops::check_stack(check, "gate_up", arguments.gate_up);
  const Shape second = ops::check_stack(check, "down", arguments.down);
  check_activation(check, arguments.activation);
  const bool has_gate = arguments.activation.gate != Activation::Gate::none;
  check.require(first.batch == second.batch && first.rows == (has_gate ? 2 : 1) * second.columns,
                "gate_up and down must have as many experts, and gate_up ",
                has_gate ? "two rows" : "a row", " for each column of down, got gate_up ", first,
                " and down ", second);

  const Shape& x = arguments.x.shape;
  check.floats("x", arguments.x);
  check.require(x.batch == 1 && x.columns == first.columns,
                "x must be one matrix with the columns of gate_up, got x ", x, " and gate_up ",
                first);
  const Shape& ids = arguments.ids.shape;
  ops::check_index_dtype(check, "ids", arguments.ids);
  check.require(ids.batch == 1 && ids.rows == x.rows, "ids must have a row for each of the ",
                x.rows, " tokens, got shape ", ids);
  check.require(ids.columns <= Groups::kMaxExtent / max_of<int64_t>(ids.rows, 1),
                "ids must have at most ", Groups::kMaxExtent, " elements, got shape ", ids);
  check.floats("weights", arguments.weights);
  check.require(arguments.weights.shape == ids, "weights must have the shape of ids, ", ids,
                ", got ", arguments.weights.shape);

  const MutableView& out = arguments.out;
  check.floats("out", out);
  check.view("", "out", out, out.dtype, {1, x.rows, second.rows});
  check.writable("out", out);
  check.require(has_contiguous_rows(out), "the rows of out must be contiguous, got strides ",
                out.strides);
}

/// The jobs of one call, with their operands in `arena`, which may be one that only counts.
class MoeSteps {
 public:
  MoeSteps(const MoeArguments& arguments, Arena& arena)
      : arguments_(arguments), check_(kMoe, arguments.out.device) {
    check_moe(check_, arguments);
    const auto& [x, gate_up, down, ids, weights, out, activation, map, weights_input] = arguments;
    const int64_t rows = ids.shape.count();
    route_ = {.ids = ids,
              .experts = static_cast<int>(down.w.layout.batch),
              .ends = arena.take<int32_t>(down.w.layout.batch),
              .pair_of_row = arena.take<int32_t>(rows),
              .row_of_pair = arena.take<int32_t>(rows)};
    if (map) {
      route_.expert_map = ops::check_indexes(check_, "expert_map", *map);
      route_.mapped_ids = map->shape.columns;
    }
    const auto matrix = [&](void* data, DType dtype, int64_t columns) {
      // Planning checks addresses, and reads none.
      alignas(Arena::kAlignment) static std::byte placeholder;
      return MutableView::matrix(data != nullptr ? data : &placeholder, dtype, rows, columns,
                                 out.device);
    };
    // Each product's input is dead by the time that the step after it writes there.
    const int64_t size = size_of(x.dtype);
    void* inputs = arena.take(rows * max_of(x.shape.columns, down.w.layout.columns) * size);
    void* outputs = arena.take<float>(rows * max_of(gate_up.w.layout.rows, out.shape.columns));
    gathered_ = matrix(inputs, x.dtype, x.shape.columns);
    projected_ = matrix(outputs, DType::float32, gate_up.w.layout.rows);
    activated_ = matrix(inputs, x.dtype, down.w.layout.columns);
    results_ = matrix(outputs, DType::float32, out.shape.columns);
  }

  /// Beyond what the constructor took.
  [[nodiscard]] std::size_t product_bytes(const Queue& queue) const {
    return max_of(first_product().workspace_bytes(queue), second_product().workspace_bytes(queue));
  }

  void run(const Queue& queue, const Arena& arena) {
    const ExpertOps& steps = ops::backend_for(kMoe, queue.device.kind).expert_ops();
    const auto has_work = [](const View& out) { return out.shape.count() > 0; };
    if (!has_work(arguments_.out)) return;
    if (route_.pairs() > 0) {
      steps.route(route_, queue);
      if (queue.device == Device::cpu()) keep_rows(route_.ends[route_.experts - 1]);
    }
    const PairWeights before{arguments_.weights, arguments_.weights_input};
    const PairWeights after{arguments_.weights, !arguments_.weights_input};
    if (has_work(gathered_))
      steps.gather({arguments_.x, before, route_.pair_of_row, gathered_}, queue);
    first_product().run(queue, arena);
    if (has_work(activated_))
      steps.activate({arguments_.activation, floats_of(projected_), activated_}, queue);
    second_product().run(queue, arena);
    steps.combine({floats_of(results_), after, route_.row_of_pair, arguments_.out}, queue);
  }

 private:
  static const float* floats_of(const View& view) { return static_cast<const float*>(view.data); }

  /// The host knows how many pairs have an expert.
  void keep_rows(int64_t rows) {
    for (MutableView* view : {&gathered_, &projected_, &activated_, &results_})
      view->shape.rows = rows;
  }

  [[nodiscard]] GroupedProduct product(const View& x, const ExpertStack& stack,
                                       const MutableView& out) const {
    return {check_, x, stack, {route_.ends, DType::int32, 1}, out, arguments_.x.shape.rows};
  }
  [[nodiscard]] GroupedProduct first_product() const {
    return product(gathered_, arguments_.gate_up, projected_);
  }
  [[nodiscard]] GroupedProduct second_product() const {
    return product(activated_, arguments_.down, results_);
  }

  const MoeArguments& arguments_;
  Validator check_;
  Route route_;
  MutableView gathered_;
  MutableView projected_;
  MutableView activated_;
  MutableView results_;
};

}  // namespace

std::size_t grouped_linear_workspace_bytes(const GroupedLinearArguments& arguments,
                                           const Context& context) {
  return check_grouped_linear(arguments).workspace_bytes(
      ops::queue_for(kGroupedLinear, arguments.out.device, context));
}

void grouped_linear(const GroupedLinearArguments& arguments, const Context& context) {
  const Device& device = arguments.out.device;
  const GroupedProduct product = check_grouped_linear(arguments);
  const Queue queue = ops::queue_for(kGroupedLinear, device, context);
  Validator(kGroupedLinear, device).workspace(context, product.workspace_bytes(queue));
  if (device == Device::cpu()) check_offsets(arguments.offsets, arguments.x.shape.rows);
  const detail::IeeeScope ieee;
  product.run(queue, Arena(context.workspace));
}

std::size_t moe_workspace_bytes(const MoeArguments& arguments, const Context& context) {
  Arena counter;
  const MoeSteps steps(arguments, counter);
  return counter.required_bytes() +
         steps.product_bytes(ops::queue_for(kMoe, arguments.out.device, context));
}

void moe(const MoeArguments& arguments, const Context& context) {
  const Device& device = arguments.out.device;
  Validator(kMoe, device).workspace(context, moe_workspace_bytes(arguments, context));
  const detail::IeeeScope ieee;
  Arena arena(context.workspace);
  MoeSteps steps(arguments, arena);
  steps.run(ops::queue_for(kMoe, device, context), arena);
}

}  // namespace tightbit
