// `grouped_linear`, `topk_softmax` and `moe`. backend/experts.h has the steps of the last.
#include "tightbit/experts.h"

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

GroupedProduct check_grouped_linear(const GroupedLinearArguments& arguments,
                                    const Context& context) {
  const Validator check(kGroupedLinear, arguments.out.device);
  const Shape w = ops::check_stack(check, "w", arguments.experts);
  const Indexes ends = ops::check_indexes(check, "offsets", arguments.offsets);
  check.require(arguments.offsets.shape.columns == w.batch,
                "offsets must have one element for each of the ", w.batch, " experts, got ",
                arguments.offsets.shape.columns);
  const int64_t rows = arguments.x.shape.rows;
  const Groups groups{.ends = ends, .clears_rest = true, .likely_rows = static_cast<int>(rows)};
  const Queue queue = ops::queue_for(kGroupedLinear, arguments.out.device, context);
  return {check, arguments.x, arguments.experts, groups, arguments.out, rows, queue};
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

void check_moe(const Validator& check, const MoeArguments& arguments) {
  const Shape first = ops::check_stack(check, "gate_up", arguments.gate_up);
  const Shape second = ops::check_stack(check, "down", arguments.down);
  check.activation(arguments.activation);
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

Routing routing_of(const Validator& check, const MoeArguments& arguments) {
  const View& ids = arguments.ids;
  Routing routing{.ids = {ids.data, ids.dtype, ids.strides.column},
                  .token_stride = ids.strides.row,
                  .slots = static_cast<int>(ids.shape.columns),
                  .pairs = static_cast<int>(ids.shape.count()),
                  .experts = static_cast<int>(arguments.down.w.layout.batch)};
  if (const std::optional<View>& map = arguments.expert_map) {
    routing.expert_map = ops::check_indexes(check, "expert_map", *map);
    routing.mapped_ids = map->shape.columns;
  }
  return routing;
}

/// The jobs of one call, with their operands in `arena`, which may be one that only counts.
class MoeSteps {
 public:
  MoeSteps(const MoeArguments& arguments, const Queue& queue, Arena& arena)
      : arguments_(arguments),
        queue_(queue),
        backend_(ops::backend_for(kMoe, queue.device.kind)),
        check_(kMoe, queue.device) {
    check_moe(check_, arguments);
    const Routing& routing = route_.routing = routing_of(check_, arguments);
    const int64_t known_ids = max_of<int64_t>(routing.mapped_ids, routing.experts);
    likely_rows_ = static_cast<int>(int64_t{routing.pairs} * routing.experts / known_ids);
    // Where few pairs share an expert, reading it twice costs less than a sort.
    constexpr int64_t kIdsPerPair = 4;
    const bool are_few =
        (arguments.x.shape.rows == 1 || kIdsPerPair * routing.pairs <= known_ids) &&
        !queue.target.batch_invariant;
    sorts_ =
        !are_few || routing.pairs == 0 || arguments.weights_input || ops::runs_on_host(backend_);
    if (sorts_) {
      route_.ends = arena.take<int32_t>(routing.experts);
      route_.pair_of_row = arena.take<int32_t>(routing.pairs);
      route_.row_of_pair = arena.take<int32_t>(routing.pairs);
      route_.tile_counters = arena.take<uint32_t>(Route::kProducts);
    }

    const DType dtype = arguments.x.dtype;
    gathered_ = unplaced(dtype, arguments.x.shape.columns);
    projected_ = unplaced(DType::float32, arguments.gate_up.w.layout.rows);
    activated_ = unplaced(dtype, arguments.down.w.layout.columns);
    // Writing these and reading them back is much of a GPU's time. In float16 they could overflow.
    const bool narrows_results =
        !ops::runs_on_host(backend_) && dtype == DType::bfloat16 && arguments.out.dtype == dtype;
    results_ = unplaced(narrows_results ? dtype : DType::float32, arguments.out.shape.columns);
    fuses_gather_ = sorts_ && !arguments.weights_input && first_product().can_gather();
    if (fuses_gather_) gathered_.shape.columns = 0;
    fuses_activation_ = first_product().can_activate(arguments.activation);
    fuses_sum_ = !sorts_ && second_product().can_combine();
    // Each step reads one buffer and writes the other.
    if (fuses_activation_) {
      share(arena, gathered_, results_);
      share(arena, activated_, activated_);
    } else {
      share(arena, gathered_, activated_);
      share(arena, projected_, results_);
    }
  }

  /// Beyond what the constructor took.
  [[nodiscard]] std::size_t product_bytes() const {
    return max_of(first_product().workspace_bytes(), second_product().workspace_bytes());
  }

  void run(const Arena& arena) {
    const ExpertOps& steps = backend_.expert_ops();
    const auto has_work = [](const View& out) { return out.shape.count() > 0; };
    if (!has_work(arguments_.out)) return;
    if (sorts_ && route_.routing.pairs > 0) {
      steps.route(route_, queue_);
      if (ops::runs_on_host(backend_)) keep_rows(route_.ends[route_.routing.experts - 1]);
    }
    const PairWeights before{arguments_.weights, arguments_.weights_input};
    const PairWeights after{arguments_.weights, !arguments_.weights_input};
    if (sorts_ && has_work(gathered_))
      steps.gather({arguments_.x, before, route_.pair_of_row, gathered_}, queue_);
    first_product().run(arena);
    if (!fuses_activation_ && has_work(activated_))
      steps.activate({arguments_.activation, projected_, activated_}, queue_);
    second_product().run(arena);
    if (!fuses_sum_) steps.combine({results_, after, route_, arguments_.out}, queue_);
  }

 private:
  /// A row for each pair.
  [[nodiscard]] MutableView unplaced(DType dtype, int64_t columns) const {
    return MutableView::matrix(Arena().take_or_placeholder(0), dtype, route_.routing.pairs, columns,
                               queue_.device);
  }

  static void share(Arena& arena, MutableView& first, MutableView& second) {
    const auto bytes = [](const View& view) { return view.shape.count() * size_of(view.dtype); };
    if (void* data = arena.take(max_of(bytes(first), bytes(second))))
      first.data = second.data = data;
  }

  /// The host knows how many pairs have an expert.
  void keep_rows(int64_t rows) {
    for (MutableView* view : {&gathered_, &projected_, &activated_, &results_})
      view->shape.rows = rows;
  }

  [[nodiscard]] GroupedProduct product(const View& x, const ExpertStack& stack, MutableView out,
                                       bool is_ready, const GatheredRows& gathered = {}) const {
    uint32_t* counter = route_.tile_counters;
    if (counter != nullptr && &stack == &arguments_.down) ++counter;
    const Groups groups{.ends = {route_.ends, DType::int32, 1},
                        .unsorted = sorts_ ? Routing{} : route_.routing,
                        .gathered = gathered,
                        .tile_counter = counter,
                        .is_ready = is_ready,
                        .likely_rows = likely_rows_};
    out.shape.rows = x.shape.rows;
    return {check_, x, stack, groups, out, arguments_.x.shape.rows, queue_};
  }

  /// The groups are ready once any kernel has waited for what wrote them: Gather, or this product.
  [[nodiscard]] GroupedProduct first_product() const {
    const Routing& routing = route_.routing;
    const GatheredRows by_index{route_.pair_of_row, routing.slots, routing.pairs};
    GroupedProduct first = product(
        sorts_ && !fuses_gather_ ? View(gathered_) : arguments_.x, arguments_.gate_up, projected_,
        sorts_ && gathered_.shape.columns > 0, fuses_gather_ ? by_index : GatheredRows{});
    if (fuses_activation_) first.activate_into(arguments_.activation, activated_);
    return first;
  }
  [[nodiscard]] GroupedProduct second_product() const {
    GroupedProduct second =
        product(activated_, arguments_.down, results_, activated_.shape.columns > 0);
    if (fuses_sum_) second.combine_into(arguments_.weights, arguments_.out);
    return second;
  }

  const MoeArguments& arguments_;
  Queue queue_;
  const Backend& backend_;
  Validator check_;
  Route route_;
  int likely_rows_ = 0;
  bool sorts_ = true;
  bool fuses_gather_ = false;
  bool fuses_activation_ = false;
  bool fuses_sum_ = false;
  MutableView gathered_;
  MutableView projected_;
  MutableView activated_;
  MutableView results_;
};

}  // namespace

std::size_t grouped_linear_workspace_bytes(const GroupedLinearArguments& arguments,
                                           const Context& context) {
  return check_grouped_linear(arguments, context).workspace_bytes();
}

void grouped_linear(const GroupedLinearArguments& arguments, const Context& context) {
  const Device& device = arguments.out.device;
  const GroupedProduct product = check_grouped_linear(arguments, context);
  Validator(kGroupedLinear, device).workspace(context, product.workspace_bytes());
  if (device == Device::cpu()) check_offsets(arguments.offsets, arguments.x.shape.rows);
  const detail::IeeeScope ieee;
  product.run(Arena(context.workspace));
}

void topk_softmax(const TopkSoftmaxArguments& arguments, const Context& context) {
  constexpr const char* kOp = "topk_softmax";
  const Shape& logits = arguments.logits.shape;
  const Validator check(kOp, arguments.logits.device);
  check.floats("logits", arguments.logits);
  check.require(logits.batch == 1 && logits.columns <= TopkSoftmaxArguments::kMaxExperts,
                "logits must be one matrix of at most ", TopkSoftmaxArguments::kMaxExperts,
                " columns, got shape ", logits);
  const Shape shape{1, logits.rows, arguments.ids.shape.columns};
  const int64_t most = min_of(logits.columns, TopkSoftmaxArguments::kMaxSlots);
  check.require(shape.columns >= 1 && shape.columns <= most, "k must be from 1 to ", most, ", got ",
                shape.columns);
  check.floats("weights", arguments.weights);
  const auto check_output = [&](const char* name, const MutableView& out, DType dtype) {
    check.view("", name, out, dtype, shape);
    check.writable(name, out);
    check.require(has_contiguous_rows(out), "the rows of ", name,
                  " must be contiguous, got strides ", out.strides);
  };
  check_output("ids", arguments.ids, DType::int64);
  check_output("weights", arguments.weights, arguments.weights.dtype);
  const Queue queue = ops::queue_for(kOp, arguments.logits.device, context);
  const detail::IeeeScope ieee;
  if (logits.rows > 0)
    ops::backend_for(kOp, queue.device.kind).expert_ops().topk_softmax({arguments}, queue);
}

std::size_t moe_workspace_bytes(const MoeArguments& arguments, const Context& context) {
  Arena counter;
  const MoeSteps steps(arguments, ops::queue_for(kMoe, arguments.out.device, context), counter);
  return counter.required_bytes() + steps.product_bytes();
}

void moe(const MoeArguments& arguments, const Context& context) {
  const Device& device = arguments.out.device;
  Validator(kMoe, device).workspace(context, moe_workspace_bytes(arguments, context));
  const detail::IeeeScope ieee;
  Arena arena(context.workspace);
  MoeSteps steps(arguments, ops::queue_for(kMoe, device, context), arena);
  steps.run(arena);
}

}  // namespace tightbit
