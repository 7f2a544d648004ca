// `fused_linear`, by the first of these routes that its arguments allow:
//
//   one launch             [norm] products [activation] [residual]     few tokens on a GPU
//   x quantized once       [norm] quantize -> each product -> ...      many, on a GPU
//   a launch for each      [norm] -> each product -> [activation] -> [norm] [residual]
//
// Under batch invariance no step is fused with another, as each route rounds in its own places.
#include <algorithm>
#include <vector>

#include "backend/experts.h"
#include "backend/fused.h"
#include "ops/decoder_checks.h"
#include "ops/dispatch.h"
#include "ops/grouped.h"
#include "tightbit/detail/decoder.h"
#include "tightbit/detail/float_mode.h"
#include "tightbit/producers.h"

namespace tightbit {
namespace {

constexpr const char* kFusedLinear = "fused_linear";

/// The jobs of one call. Each step reads what the one before it wrote.
class FusedSteps {
 public:
  FusedSteps(const FusedLinearArguments& arguments, const Context& context)
      : arguments_(arguments),
        context_(context),
        queue_(ops::queue_for(kFusedLinear, arguments.x.device, context)),
        backend_(ops::backend_for(kFusedLinear, queue_.device.kind)) {
    check();
    if (!ops::runs_on_host(backend_) && arguments.out.shape.count() > 0 && !context.batch_invariant)
      choose_route();
  }

  /// Finds room for what passes between the steps. The arena may be one that only counts.
  void place(Arena& arena) {
    const View& x = input_;
    const auto take = [&](DType dtype, int64_t columns) {
      return matrix_in(arena, dtype, x.shape.rows, columns);
    };
    if (has_prologue()) prologue_.out = take(x.dtype, x.shape.columns);
    if (codes_) {
      const Shape blocks = scale_shape(codes_->block, x.shape);
      codes_->data = take(codes_->format->data_dtype, x.shape.columns);
      codes_->scale = matrix_in(arena, DType::float32, blocks.rows, blocks.columns);
      const std::size_t bytes =
          fuses_prologue_ ? fused_quantize_workspace_bytes(producer(), *codes_, {}, context_)
                          : quantize_workspace_bytes(floats(), *codes_, {}, context_);
      context_.workspace = {arena.take(static_cast<int64_t>(bytes)), bytes};
    }
    projected_ = arguments_.activation && joined_.empty()
                     ? take(ops::runs_on_host(backend_) ? DType::float32 : x.dtype, channels_)
                     : arguments_.out;
  }

  /// Calls `body(arguments)` for each product that is a launch of its own.
  template <class Body>
  void for_each_product(const Body& body) const {
    if (!joined_.empty()) return;
    int64_t first = 0;
    for (const Projection& each : arguments_.projections) {
      LinearArguments product = product_of(each, floats(), projected_, first);
      if (codes_) {
        product.x = QuantizedView(*codes_);
        product.activations = std::nullopt;
      }
      body(product);
      first += each.w.layout.rows;
    }
  }

  template <class Multiply>
  void run(const Multiply& multiply) {
    if (prologue_.out.shape.count() > 0) run_prologue();
    if (codes_) {
      fuses_prologue_ ? fused_quantize(producer(), *codes_, {}, context_)
                      : quantize(floats(), *codes_, {}, context_);
    }
    for_each_product(multiply);
    if (arguments_.out.shape.count() == 0) return;
    if (!joined_.empty()) {
      for (Matmul& product : joined_) point_at(floats(), product);
      backend_.fused_ops().multiply(joined_job(fuses_prologue_), queue_);
    } else if (const std::optional<Activation>& activation = arguments_.activation) {
      backend_.expert_ops().activate({*activation, projected_, arguments_.out}, queue_);
    }
    if (arguments_.output_norm || (arguments_.residual && joined_.empty()))
      backend_.fused_ops().normalize(epilogue_, queue_);
  }

 private:
  void check() {
    const ops::Validator check(kFusedLinear, queue_.device);
    check_matrix(check, arguments_.x);
    View& x = input_ = arguments_.x;
    if (const std::optional<Activation>& activation = arguments_.input_activation) {
      check.activation(*activation);
      const int parts = activation->gate == Activation::Gate::none ? 1 : 2;
      check.require(!arguments_.norm && x.shape.columns % parts == 0 &&
                        !ops::runs_on_host(backend_) &&
                        (x.shape.rows <= 1 || x.strides.row == x.shape.columns),
                    "an input's activation needs a GPU, no norm, and a dense x with an equally "
                    "wide gate and up, got x ",
                    x.shape);
      x.shape.columns /= parts;
    }
    check.require(!arguments_.projections.empty(), "there must be at least one weight");
    for (const Projection& projection : arguments_.projections) {
      const PackedLayout& w = projection.w.layout;
      check.require(w.batch == 1 && w.columns == x.shape.columns,
                    "each weight must be one matrix with the columns of x, got x ", x.shape,
                    " and a weight ", Shape{w.batch, w.rows, w.columns});
      channels_ += w.rows;
    }
    Shape shape{1, x.shape.rows, channels_};
    if (const std::optional<Activation>& activation = arguments_.activation) {
      check.activation(*activation);
      if (activation->gate != Activation::Gate::none) {
        check.require(channels_ % 2 == 0, "gate and up must be equally wide, got ", channels_,
                      " rows for both");
        shape.columns /= 2;
      }
    }
    check_output(check, "out", arguments_.out, x.dtype, shape);
    if (arguments_.residual) check_rows(check, "residual", *arguments_.residual, x.dtype, shape);
    check.require(is_finite(arguments_.residual_scale) &&
                      (arguments_.residual || arguments_.residual_scale == 1.0F),
                  "residual_scale must be finite, and 1 without a residual, got ",
                  arguments_.residual_scale);
    prologue_ = {x, check_norm(check, "norm_weight", arguments_.norm, x.dtype, x.shape.columns)};
    epilogue_ = {
        arguments_.out,
        check_norm(check, "output_norm_weight", arguments_.output_norm, x.dtype, shape.columns),
        arguments_.residual.value_or(View{}), arguments_.residual_scale, arguments_.out};
  }

  void choose_route() {
    const bool has_several = arguments_.projections.size() > 1;
    if (!has_several && !has_prologue() && !arguments_.activation &&
        (!arguments_.residual || arguments_.output_norm))
      return;
    std::vector<ops::LinearCall> calls;
    int64_t first = 0;
    for (const Projection& each : arguments_.projections) {
      MutableView out = arguments_.out;
      out.strides.row = max_of(out.strides.row, channels_);
      ops::LinearCall& call = calls.emplace_back(
          ops::check_linear(product_of(each, input_, out, first), {}, kFusedLinear));
      ops::settle_activations(call, backend_, queue_.target);
      call.product.out.stride = arguments_.out.strides.row;
      if (!arguments_.activation) first += each.w.layout.rows;
    }
    if (std::ranges::none_of(calls, [](const auto& call) { return call.quantization.has_value(); }))
      return join(calls);
    if (has_several || has_prologue()) share_codes(calls);
  }

  void join(std::span<const ops::LinearCall> calls) {
    for (const ops::LinearCall& call : calls) point_at(input_, joined_.emplace_back(call.product));
    const Fusion fusion = backend_.fused_ops().fusion_of(joined_job(true), queue_.target);
    if (fusion == Fusion::none) joined_.clear();
    fuses_prologue_ = fusion == Fusion::all;
  }

  /// With few tokens a product's kernel quantizes them for itself.
  void share_codes(std::span<const ops::LinearCall> calls) {
    constexpr int64_t kFewTokens = 16;
    const std::optional<ActivationRounding>& first = calls[0].quantization;
    if (input_.shape.rows <= kFewTokens || input_.shape.columns == 0 || !first ||
        first->format->has_fixed_block || code_bits(first->format->id) != 8)
      return;
    for (const ops::LinearCall& call : calls) {
      const std::optional<ActivationRounding>& own = call.quantization;
      if (!own || own->scale || own->format != first->format || own->block != first->block) return;
    }
    codes_ = MutableQuantizedView{first->format, first->block.value_or(Block::row())};
    fuses_prologue_ = arguments_.input_activation == Activation{} ||
                      (prologue_.norm.present() && prologue_.norm.weight_offset == 0.0F);
  }

  /// The output's norm must come before the residual.
  [[nodiscard]] FusedProducts joined_job(bool with_norm) const {
    return {joined_, with_norm ? prologue_.norm : RowNorm{}, arguments_.activation,
            arguments_.output_norm ? View{} : epilogue_.residual, arguments_.residual_scale};
  }

  /// Whether a step before the products is a launch of its own.
  [[nodiscard]] bool has_prologue() const {
    return (arguments_.norm || arguments_.input_activation) && !fuses_prologue_;
  }
  void run_prologue() const {
    if (const std::optional<Activation>& activation = arguments_.input_activation)
      return backend_.expert_ops().activate({*activation, arguments_.x, prologue_.out}, queue_);
    backend_.fused_ops().normalize(prologue_, queue_);
  }
  /// What the step after that reads.
  [[nodiscard]] View floats() const { return has_prologue() ? View(prologue_.out) : input_; }
  [[nodiscard]] Producer producer() const {
    if (const std::optional<Norm>& norm = arguments_.norm)
      return RmsNorm{input_, norm->weight, norm->epsilon};
    View up = input_;
    up.data = byte_address(input_, {0, 0, input_.shape.columns});
    return SiluMul{input_, up};
  }

  [[nodiscard]] MutableView matrix_in(Arena& arena, DType dtype, int64_t rows,
                                      int64_t columns) const {
    return MutableView::matrix(arena.take_or_placeholder(rows * columns * size_of(dtype)), dtype,
                               rows, columns, queue_.device);
  }

  static void point_at(const View& x, Matmul& product) {
    product.x.data = static_cast<const uint8_t*>(x.data);
    product.x.stride = (x.shape.rows > 1 ? x.strides.row : x.shape.columns) * size_of(x.dtype);
  }

  /// It writes the columns of `out` from `first` on.
  static LinearArguments product_of(const Projection& each, const View& x, MutableView out,
                                    int64_t first) {
    if (out.shape.count() > 0) out.data = byte_address(out, {0, 0, first});
    out.shape.columns = each.w.layout.rows;
    return {
        x, each.w, out, each.bias, each.activations, each.round_weights, each.round_activations};
  }

  const FusedLinearArguments& arguments_;
  /// With the workspace for quantizing x.
  Context context_;
  Queue queue_;
  const Backend& backend_;
  int64_t channels_ = 0;
  /// x, with the columns that the products take.
  View input_;
  Normalize prologue_;
  /// Whether the next step applies the norm or the activation of x.
  bool fuses_prologue_ = false;
  /// The products, if they are one launch.
  std::vector<Matmul> joined_;
  /// x, if it is quantized once for all of them.
  std::optional<MutableQuantizedView> codes_;
  MutableView projected_;
  Normalize epilogue_;
};

}  // namespace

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
  ops::Validator(kFusedLinear, arguments.x.device)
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

}  // namespace tightbit
