// `rms_norm`, `fused_linear` and `rotary_embedding`.
#include "tightbit/decoder.h"

#include <limits>

#include "backend/experts.h"
#include "backend/fused.h"
#include "ops/dispatch.h"
#include "ops/grouped.h"
#include "ops/validate.h"
#include "tightbit/detail/decoder.h"
#include "tightbit/detail/float_mode.h"

namespace tightbit {
namespace {

using ops::Validator;

constexpr const char* kRmsNorm = "rms_norm";
constexpr const char* kFusedLinear = "fused_linear";
constexpr const char* kRotary = "rotary_embedding";

void check_rows(const Validator& check, const char* name, const View& view, DType dtype,
                const Shape& shape) {
  check.view("", name, view, dtype, shape);
  check.require(has_contiguous_rows(view), "the rows of ", name,
                " must be contiguous, got strides ", view.strides);
}

void check_matrix(const Validator& check, const View& x) {
  check.floats("x", x);
  check_rows(check, "x", x, x.dtype, {1, x.shape.rows, x.shape.columns});
}

void check_output(const Validator& check, const char* name, const MutableView& out, DType dtype,
                  const Shape& shape) {
  check_rows(check, name, out, dtype, shape);
  check.writable(name, out);
}

RowNorm checked(const Validator& check, const char* name, const std::optional<Norm>& norm,
                DType dtype, int64_t columns) {
  if (!norm) return {};
  check_rows(check, name, norm->weight, dtype, {1, 1, columns});
  check.require(norm->epsilon >= 0.0F && is_finite(norm->epsilon),
                "eps must be finite and not negative, got ", norm->epsilon);
  check.require(is_finite(norm->weight_offset), "weight_offset must be finite, got ",
                norm->weight_offset);
  const float per_column = 1.0F / static_cast<float>(max_of<int64_t>(columns, 1));
  return {norm->weight.data, norm->weight_offset, {per_column, norm->epsilon}};
}

/// The jobs of one call of `fused_linear`. Each step reads what the one before it wrote.
class FusedSteps {
 public:
  FusedSteps(const FusedLinearArguments& arguments, const Context& context)
      : arguments_(arguments),
        queue_(ops::queue_for(kFusedLinear, arguments.x.device, context)),
        backend_(ops::backend_for(kFusedLinear, queue_.device.kind)) {
    const Validator check(kFusedLinear, queue_.device);
    const View& x = arguments.x;
    check_matrix(check, x);
    check.require(!arguments.projections.empty(), "there must be at least one weight");
    for (const Projection& projection : arguments.projections) {
      const PackedLayout& w = projection.w.layout;
      check.require(w.batch == 1 && w.columns == x.shape.columns,
                    "each weight must be one matrix with the columns of x, got x ", x.shape,
                    " and a weight ", Shape{w.batch, w.rows, w.columns});
      channels_ += w.rows;
    }
    Shape shape{1, x.shape.rows, channels_};
    if (const std::optional<Activation>& activation = arguments.activation) {
      check.activation(*activation);
      if (activation->gate != Activation::Gate::none) {
        check.require(channels_ % 2 == 0, "gate and up must be equally wide, got ", channels_,
                      " rows for both");
        shape.columns /= 2;
      }
    }
    check_output(check, "out", arguments.out, x.dtype, shape);
    if (arguments.residual) check_rows(check, "residual", *arguments.residual, x.dtype, shape);
    check.require(is_finite(arguments.residual_scale) &&
                      (arguments.residual || arguments.residual_scale == 1.0F),
                  "residual_scale must be finite, and 1 without a residual, got ",
                  arguments.residual_scale);
    prologue_ = {x, checked(check, "norm_weight", arguments.norm, x.dtype, x.shape.columns)};
    epilogue_ = {
        arguments.out,
        checked(check, "output_norm_weight", arguments.output_norm, x.dtype, shape.columns),
        arguments.residual.value_or(View{}), arguments.residual_scale, arguments.out};
  }

  /// Finds room for what passes between the steps. The arena may be one that only counts.
  void place(Arena& arena) {
    const View& x = arguments_.x;
    const auto take = [&](DType dtype, int64_t columns) {
      // Planning a product checks addresses, and reads none.
      alignas(Arena::kAlignment) static std::byte placeholder;
      std::byte* data = arena.take(x.shape.rows * columns * size_of(dtype));
      return MutableView::matrix(data != nullptr ? data : &placeholder, dtype, x.shape.rows,
                                 columns, x.device);
    };
    if (prologue_.norm.present()) prologue_.out = take(x.dtype, x.shape.columns);
    projected_ = arguments_.activation
                     ? take(ops::runs_on_host(backend_) ? DType::float32 : x.dtype, channels_)
                     : arguments_.out;
  }

  /// Calls `body(arguments)` for each product.
  template <class Body>
  void for_each_product(const Body& body) const {
    const View x = prologue_.norm.present() ? View(prologue_.out) : arguments_.x;
    int64_t first = 0;
    for (const Projection& each : arguments_.projections) {
      MutableView out = projected_;
      if (out.shape.count() > 0) out.data = byte_address(out, {0, 0, first});
      out.shape.columns = each.w.layout.rows;
      first += out.shape.columns;
      body(LinearArguments{x, each.w, out, each.bias, each.activations, each.round_weights,
                           each.round_activations});
    }
  }

  template <class Multiply>
  void run(const Multiply& multiply) const {
    if (prologue_.out.shape.count() > 0) backend_.fused_ops().normalize(prologue_, queue_);
    for_each_product(multiply);
    if (arguments_.out.shape.count() == 0) return;
    if (const std::optional<Activation>& activation = arguments_.activation)
      backend_.expert_ops().activate({*activation, projected_, arguments_.out}, queue_);
    if (arguments_.output_norm || arguments_.residual)
      backend_.fused_ops().normalize(epilogue_, queue_);
  }

 private:
  const FusedLinearArguments& arguments_;
  Queue queue_;
  const Backend& backend_;
  int64_t channels_ = 0;
  Normalize prologue_;
  MutableView projected_;
  Normalize epilogue_;
};

void check_heads(const Validator& check, const char* name, const Heads& heads, const View& qkv,
                 int64_t size) {
  check.require(heads.count > 0 && heads.count <= qkv.shape.columns &&
                    (heads.count == 1 || heads.stride != 0),
                name, " must have heads of their own, got ", heads.count, " with stride ",
                heads.stride);
  check_output(check, name, heads.first, qkv.dtype, {qkv.shape.batch, qkv.shape.rows, size});
}

Rotate checked(const RotaryArguments& arguments) {
  const View& qkv = arguments.qkv;
  const Validator check(kRotary, qkv.device);
  const int64_t size = arguments.keys.first.shape.columns;
  check.floats("qkv", qkv);
  check_rows(check, "qkv", qkv, qkv.dtype, qkv.shape);
  check.require(size > 0 && size <= std::numeric_limits<int>::max(),
                "a head must have columns, and fewer than 2^31, got ", size);
  check_heads(check, "keys", arguments.keys, qkv, size);
  check_heads(check, "values", arguments.values, qkv, size);
  check_heads(check, "queries", arguments.queries, qkv, size);
  const int64_t heads = arguments.queries.count + arguments.keys.count + arguments.values.count;
  check.require(qkv.shape.columns % size == 0 && qkv.shape.columns / size == heads,
                "qkv must have ", heads, " heads of ", size, " columns, got shape ", qkv.shape);

  const int64_t rotary = arguments.rotary_size;
  const Shape& table = arguments.cos.shape;
  check.require(rotary >= 0 && rotary % 2 == 0 && rotary <= size,
                "rotary_size must be even, and at most a head's ", size, ", got ", rotary);
  check.require((table.batch == 1 || table.batch == qkv.shape.batch) &&
                    table.rows == qkv.shape.rows &&
                    (table.columns == rotary || table.columns == rotary / 2),
                "cos must have a row of ", rotary, " or ", rotary / 2,
                " columns for each token of qkv ", qkv.shape, ", got shape ", table);
  const auto repeated = [&](const char* name, View view) {
    check_rows(check, name, view, qkv.dtype, table);
    if (table.batch == 1) view.strides.batch = 0;
    return view;
  };
  check.require(
      !(arguments.query_norm || arguments.key_norm) || size <= RotaryArguments::kMaxNormalizedHead,
      "a head with a norm may have up to ", RotaryArguments::kMaxNormalizedHead, " columns, got ",
      size);
  return {.qkv = qkv,
          .cos = repeated("cos", arguments.cos),
          .sin = repeated("sin", arguments.sin),
          .head_size = static_cast<int>(size),
          .pairs = static_cast<int>(rotary / 2),
          .table_step = static_cast<int>(table.columns - rotary / 2),
          .query_norm = checked(check, "query_norm_weight", arguments.query_norm, qkv.dtype, size),
          .key_norm = checked(check, "key_norm_weight", arguments.key_norm, qkv.dtype, size),
          .queries = arguments.queries,
          .keys = arguments.keys,
          .values = arguments.values};
}

}  // namespace

void rms_norm(const View& x, const Norm& norm, const MutableView& out, const Context& context) {
  const detail::IeeeScope ieee;
  const Validator check(kRmsNorm, x.device);
  check_matrix(check, x);
  check_output(check, "out", out, x.dtype, x.shape);
  const Normalize job{
      .x = x, .norm = checked(check, "weight", norm, x.dtype, x.shape.columns), .out = out};
  const Queue queue = ops::queue_for(kRmsNorm, x.device, context);
  if (x.shape.count() > 0)
    ops::backend_for(kRmsNorm, x.device.kind).fused_ops().normalize(job, queue);
}

std::size_t fused_linear_workspace_bytes(const FusedLinearArguments& arguments,
                                         const Context& context) {
  FusedSteps steps(arguments, context);
  Arena counter;
  steps.place(counter);
  std::size_t most = 0;
  steps.for_each_product([&](const LinearArguments& product) {
    most = max_of(most, linear_workspace_bytes(product, context));
  });
  return counter.required_bytes() + most;
}

void fused_linear(const FusedLinearArguments& arguments, const Context& context) {
  const detail::IeeeScope ieee;
  Validator(kFusedLinear, arguments.x.device)
      .workspace(context, fused_linear_workspace_bytes(arguments, context));
  FusedSteps steps(arguments, context);
  Arena arena(context.workspace);
  steps.place(arena);
  Context rest = context;
  rest.workspace = context.workspace.subspan(arena.required_bytes());
  steps.run([&](const LinearArguments& product) { linear(product, rest); });
}

void detail::tuned_fused_linear(const FusedLinearArguments& arguments, const Context& context,
                                const WorkspaceSource& of_steps,
                                const WorkspaceSource& of_product) {
  const IeeeScope ieee;
  FusedSteps steps(arguments, context);
  Arena counter;
  steps.place(counter);
  if (counter.required_bytes() > 0) {
    Arena arena(of_steps(counter.required_bytes()));
    steps.place(arena);
  }
  steps.run(
      [&](const LinearArguments& product) { tuned_linear(product, {}, context, of_product); });
}

void rotary_embedding(const RotaryArguments& arguments, const Context& context) {
  const detail::IeeeScope ieee;
  const Rotate job = checked(arguments);
  const Queue queue = ops::queue_for(kRotary, job.qkv.device, context);
  if (job.qkv.shape.count() > 0)
    ops::backend_for(kRotary, queue.device.kind).fused_ops().rotate(job, queue);
}

}  // namespace tightbit
