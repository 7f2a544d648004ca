// One decode step through a run of dense decoder layers, on the CPU. There the calls for a small
// model's layers would take as long as their work. The steps are those of
// python/tightbit/_models/blocks/decoder_layer.py, and attention is torch's.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <variant>

#include "decoder_operands.h"

namespace tightbit::binding {
namespace {

constexpr const char* kOp = "decode_layers";

/// A layer's descriptors, and its tensors beside the products' operands. An empty tensor stands for
/// a norm or a mask that it lacks.
enum Step : std::uint8_t { kQkv, kOutput, kGateUp, kDown, kRotary, kSteps };
enum Other : std::uint8_t {
  kQueryNorm = kRotary,
  kKeyNorm,
  kKeys,
  kValues,
  kMask,
  kCos,
  kSin,
  kOthers
};

class Layer {
 public:
  Layer(Call& call, std::span<const StepsDescriptor> steps, std::span<const Tensor> others,
        std::span<const Tensor>& operands)
      : call_(call), steps_(steps), others_(others), operands_(operands) {}

  /// `out` may be `x`.
  void run(const View& x, const MutableView& out) {
    thread_local std::vector<std::byte> of_projected;
    thread_local std::vector<std::byte> of_hidden;
    const Tensor attended = attend(multiply(kQkv, x, std::nullopt, &of_projected));
    const View hidden = multiply(kOutput, call_.rows(attended), x, &of_hidden);
    multiply(kDown, multiply(kGateUp, hidden, std::nullopt, &of_projected), hidden, out);
  }

 private:
  [[nodiscard]] std::optional<Norm> norm(int index, Step step) const {
    if (others_[index].numel() == 0) return std::nullopt;
    return read_norm(call_, others_[index], steps_[step]);
  }

  /// A step with a residual has its norm after the products.
  View multiply(Step step, const View& x, const std::optional<View>& residual,
                const std::variant<std::vector<std::byte>*, MutableView>& to) {
    const StepsDescriptor& steps = steps_[step];
    const std::vector<Projection> projections = read_projections(call_, operands_, steps);
    FusedLinearArguments arguments{.x = x,
                                   .projections = projections,
                                   .activation = steps.activation,
                                   .residual = residual,
                                   .residual_scale = steps.residual_scale};
    (residual ? arguments.output_norm : arguments.norm) = norm(step, step);
    if (auto* const* kept = std::get_if<std::vector<std::byte>*>(&to)) {
      const std::int64_t columns = output_columns(arguments);
      const std::span memory = call_.workspace(x.shape.rows * columns * size_of(x.dtype), **kept);
      arguments.out = MutableView::matrix(memory.data(), x.dtype, x.shape.rows, columns);
    } else {
      arguments.out = std::get<MutableView>(to);
    }
    run_fused_linear(call_, arguments);
    return arguments.out;
  }

  /// Returns [sequences, all heads' columns].
  Tensor attend(const View& projected) {
    // Beyond so many keys, the heads that share them go as one head's tokens, and read them once.
    constexpr std::int64_t kCachedKeys = 512;
    const Tensor& keys = others_[kKeys];
    const StepsDescriptor& steps = steps_[kRotary];
    const auto [batch, sequences, columns] = projected.shape;
    RotaryArguments arguments{
        .qkv = {projected.data, projected.dtype, {sequences, 1, columns}, {columns, columns, 1}},
        .cos = call_.rows(others_[kCos]),
        .sin = call_.rows(others_[kSin]),
        .rotary_size = steps.rotary_size.value_or(0),
        .query_norm = norm(kQueryNorm, kRotary),
        .key_norm = norm(kKeyNorm, kRotary),
        .keys = read_cache(call_, "keys", keys, 1, false),
        .values = read_cache(call_, "values", others_[kValues], 1, false)};
    const std::int64_t size = keys.size(3);
    call_.require(size > 0 && keys.size(1) > 0, "the keys must have heads");
    const std::int64_t heads = columns / size - 2 * keys.size(1);
    const std::int64_t group = keys.size(2) > kCachedKeys ? heads / keys.size(1) : 1;
    call_.require(heads > 0 && heads % keys.size(1) == 0,
                  "each head of keys must have as many of queries");
    const Tensor queries = call_.allocate({sequences, heads / group, group, size}, projected.dtype);
    arguments.queries = {{queries.data_ptr(),
                          projected.dtype,
                          {sequences, 1, size},
                          {heads * size, heads * size, 1}},
                         heads,
                         size};
    rotary_embedding(arguments, call_.context());

    AtenTensorHandle mask = others_[kMask].get();
    double scale = steps.attention_scale;
    AtenTensorHandle attended = nullptr;
    AtenTensorHandle log_sums = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
        queries.get(), keys.get(), others_[kValues].get(), 0.0, 0,
        others_[kMask].numel() == 0 ? nullptr : &mask, &scale, &attended, &log_sums));
    const Tensor unused(log_sums);
    return torch::stable::reshape(Tensor(attended), {sequences, heads * size});
  }

  Call& call_;
  std::span<const StepsDescriptor> steps_;
  std::span<const Tensor> others_;
  std::span<const Tensor>& operands_;
};

Tensor decode_layers_op(Tensor x, std::vector<Tensor> operands, std::string text,
                        std::vector<Tensor> others) {
  Call call(kOp, x);
  const std::span<const StepsDescriptor> steps = parse_steps_descriptors(kOp, text);
  const std::size_t layers = steps.size() / kSteps;
  call.require(x.is_cpu() && layers > 0 && others.size() == layers * kOthers,
               "it takes one layer or more on the CPU, each with all its tensors");
  View input = call.rows(x, Fold::into_rows);
  Tensor out = call.allocate(sizes_of(x), input.dtype);
  const MutableView output = call.output(out, Fold::into_rows);
  std::span<const Tensor> rest = operands;
  for (std::size_t layer = 0; layer < layers; ++layer, input = output) {
    Call own(kOp, x);
    Layer(own, steps.subspan(layer * kSteps), std::span(others).subspan(layer * kOthers), rest)
        .run(input, output);
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tightbit, CompositeExplicitAutograd, m) {
  m.impl("_decode_layers", boxed<&decode_layers_op>);
}

}  // namespace tightbit::binding
