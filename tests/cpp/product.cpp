#include "product.h"

#include <cmath>
#include <vector>

#include "formats/registry.h"

namespace tightbit::testing {
namespace {

/// An operand in double precision: the terms of its sums, and what multiplies each row's sums.
struct Expansion {
  explicit Expansion(const Matrix& x) : terms(x.size()), factors(x.view().shape.rows, 1.0F) {
    for (int64_t i = 0; i < x.size(); ++i) terms[i] = x.value(i);
  }

  explicit Expansion(const Quantized& q) : terms(q.shape.count()), factors(q.shape.rows, 1.0F) {
    const auto& [batch, rows, columns] = q.shape;
    const bool is_gguf = q.format->has_inline_scales;
    const bool has_block_scales = is_gguf || q.scale.view().shape.columns > 1;
    is_integer = q.format->data_dtype == DType::int8 && !has_block_scales;
    if (is_gguf) visit_gguf(q.format->id, [&]<class F>(F) { expand_blocks<F>(q.data); });
    for (int64_t i = 0; i < q.shape.count() && !is_gguf; ++i) {
      const int64_t block = q.block_of(i);
      terms[i] = q.code_value(i) - q.zero_point_of(block);
      if (has_block_scales) terms[i] *= q.scale_of(block);
    }
    for (int64_t row = 0; row < rows && columns > 0; ++row) {
      if (!has_block_scales)
        factors[row] *= static_cast<float>(q.scale_of(q.block_of(row * columns)));
      if (q.global_scale) {
        factors[row] *= static_cast<float>(q.global_scale->value(row % q.global_scale->size()));
      }
    }
  }

  template <class F>
  void expand_blocks(const Matrix& data) {
    std::vector<uint8_t> bytes(data.size());
    for (int64_t i = 0; i < data.size(); ++i) bytes[i] = data.bits(i);
    for (int64_t i = 0; i < std::ssize(terms); ++i) {
      const gguf::Line line = gguf::line_at<F>(bytes, i / F::kGroup);
      const double level = F::Code::value(gguf::read(bytes, gguf::StandardRow<F>{}.code(i)));
      terms[i] = line.step * level + line.offset;
      sizes.push_back(std::abs(line.step * level) + std::abs(line.offset));
    }
  }

  /// What a term's error is in proportion to. An offset may be summed apart from its levels.
  [[nodiscard]] double size(int64_t i) const {
    return sizes.empty() ? std::abs(terms[i]) : sizes[i];
  }

  std::vector<double> terms;
  std::vector<double> sizes;
  std::vector<float> factors;
  bool is_integer = false;
};

/// The interval that each output must lie in. Both ends are NaN where it must be NaN.
class Answer {
 public:
  explicit Answer(const Product& product) {
    const Expansion x = std::visit([](const auto& part) { return Expansion(part); }, product.x);
    const Expansion w(product.w);
    const int64_t k = product.w.shape.columns;
    const auto* codes = std::get_if<Quantized>(&product.x);
    const bool rounds_levels =
        product.w.format->name == "nf4" && codes != nullptr && codes->format->name == "int8";
    const double share =
        static_cast<double>(k + kOtherRoundings) * 0x1p-24 + (rounds_levels ? 0x1p-12 : 0.0);
    const auto rounded = [&](double value) {
      return value_of(product.out_dtype, nearest(product.out_dtype, value));
    };
    for (int64_t token = 0; token < std::ssize(x.factors); ++token) {
      for (int64_t channel = 0; channel < std::ssize(w.factors); ++channel) {
        double sum = 0;
        double magnitude = 0;
        for (int64_t i = 0; i < k; ++i) {
          sum += x.terms[token * k + i] * w.terms[channel * k + i];
          magnitude += std::abs(x.terms[token * k + i]) * w.size(channel * k + i);
        }
        const double bias = product.bias ? product.bias->value(channel) : 0.0;
        const double factor = double{x.factors[token]} * w.factors[channel];
        double value = sum * factor + bias;
        double error = share * magnitude * std::abs(factor) + 0x1p-24 * std::abs(bias);
        if (x.is_integer && w.is_integer) {
          value = static_cast<float>(sum) * x.factors[token] * w.factors[channel] +
                  static_cast<float>(bias);
          error = 0;
        }
        if (!std::isfinite(value)) error = 0;
        intervals_.push_back({rounded(value - error), rounded(value + error)});
      }
    }
  }

  [[nodiscard]] ::testing::AssertionResult admits(const Matrix& out) const {
    for (int64_t i = 0; i < out.size(); ++i) {
      const auto [lowest, highest] = intervals_[i];
      const double value = out.value(i);
      if (std::isnan(lowest) ? std::isnan(value) : lowest <= value && value <= highest) continue;
      return ::testing::AssertionFailure()
             << "output " << i << " is " << value << ", not from " << lowest << " to " << highest;
    }
    if (!out.gaps_are_intact()) return ::testing::AssertionFailure() << "a gap was written to";
    return ::testing::AssertionSuccess();
  }

 private:
  /// Beside the K of the sum: block scales, the factors and the bias.
  static constexpr int kOtherRoundings = 6;

  std::vector<std::array<double, 2>> intervals_;
};

}  // namespace

LinearArguments Product::arguments(const Matrix& out) const {
  LinearArguments arguments{.w = QuantizedView(w.view()), .out = out.view()};
  if (const auto* floats = std::get_if<Matrix>(&x)) {
    arguments.x = View(floats->view());
  } else {
    arguments.x = QuantizedView(std::get<Quantized>(x).view());
  }
  if (bias) arguments.bias = bias->view();
  return arguments;
}

Matrix Product::new_output() const {
  const auto* floats = std::get_if<Matrix>(&x);
  const Matrix& rows = floats != nullptr ? *floats : std::get<Quantized>(x).data;
  return {out_dtype, {1, rows.view().shape.rows, w.data.view().shape.rows}, out_spacing};
}

void run_linear(const LinearArguments& arguments, const Executor& executor,
                const detail::LinearExtras& extras) {
  // One byte more than is used, so that the workspace starts at an odd address.
  const std::size_t bytes =
      detail::linear_workspace_bytes(arguments, extras, {.executor = &executor});
  const Memory workspace(bytes + 1);
  detail::linear(arguments, extras, {workspace.bytes().first(bytes), nullptr, &executor});
  EXPECT_TRUE(workspace.margins_are_intact());
  EXPECT_EQ(workspace.bytes().back(), Memory::kPoison);
}

::testing::AssertionResult is_right(const Product& product, const Matrix& out) {
  return Answer(product).admits(out);
}

void check_every_kernel(const Product& product) {
  const Answer answer(product);

  const Threads one(1);
  const Threads three(3);
  const Packed packed(product.w.view(), {.executor = &three});
  const std::vector<Explanation> choices =
      detail::linear_choices(product.arguments(product.new_output()), {.executor = &one});
  for (int choice = 0; choice < std::ssize(choices); ++choice) {
    SCOPED_TRACE(choices[choice].kernel + ": " + choices[choice].reason);
    const Matrix out = product.new_output();
    run_linear(product.arguments(out), one, {.choice = choice});
    ASSERT_TRUE(answer.admits(out));

    for (const bool is_packed : {false, true}) {
      if (!is_packed && choices[choice].generic) continue;
      const Matrix again = product.new_output();
      LinearArguments arguments = product.arguments(again);
      if (is_packed) arguments.w = packed.view;
      run_linear(arguments, three, {.choice = choice});
      ASSERT_TRUE(same(again, out)) << (is_packed ? "packed" : "row-major") << ", on 3 threads";
    }
  }
}

}  // namespace tightbit::testing
