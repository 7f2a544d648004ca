// Quantizes a weight to MXFP4, packs it, multiplies by it, and checks the product.
#include <tightbit/tightbit.h>

#include <cmath>
#include <cstdio>
#include <exception>
#include <random>
#include <vector>

namespace tb = tightbit;

namespace {

constexpr std::int64_t kM = 3;
constexpr std::int64_t kN = 200;
constexpr std::int64_t kK = 512;

struct Product {
  std::vector<float> y = std::vector<float>(kM * kN);
  /// The values that the quantized weight holds.
  std::vector<float> rounded_weight = std::vector<float>(kN * kK);
};

/// A view of a dense matrix of floats.
tb::MutableView view_of(std::vector<float>& values, std::int64_t rows, std::int64_t columns) {
  return tb::MutableView::matrix(values.data(), tb::DType::float32, rows, columns);
}

/// Sizes `memory` for a dense matrix, and returns a view of that.
tb::MutableView allocate(std::vector<std::byte>& memory, tb::DType dtype, const tb::Shape& shape) {
  memory.resize(shape.count() * tb::size_of(dtype));
  return tb::MutableView::matrix(memory.data(), dtype, shape.rows, shape.columns);
}

Product multiply(const tb::View& x, const tb::View& weight) {
  Product product;

  // Quantize into memory of our own, in the layout that checkpoints use.
  const tb::Format& format = tb::format_named("mxfp4");
  const tb::Block block = format.default_block;
  std::vector<std::byte> codes;
  std::vector<std::byte> scales;
  const tb::MutableQuantizedView quantized{
      .format = &format,
      .block = block,
      .data = allocate(codes, format.data_dtype, tb::data_shape(format, weight.shape)),
      .scale = allocate(scales, format.scale_dtype, tb::scale_shape(block, weight.shape))};
  std::vector<std::byte> workspace(tb::quantize_workspace_bytes(weight, quantized));
  tb::quantize(weight, quantized, {}, {.workspace = workspace});

  // Pack once. A vector's memory is aligned enough.
  const tb::PackedLayout layout = tb::packed_layout(quantized);
  std::vector<std::byte> buffer(tb::packed_bytes(layout));
  const tb::PackedView packed = tb::pack(quantized, layout, buffer);

  // Multiply as often as you like.
  const tb::LinearArguments arguments{.x = x, .w = packed, .out = view_of(product.y, kM, kN)};
  workspace.resize(tb::linear_workspace_bytes(arguments));
  tb::linear(arguments, {.workspace = workspace});

  const tb::Explanation choice = tb::explain(arguments);
  std::printf("ran %s on %s\n", choice.kernel.c_str(), choice.target.c_str());
  tb::dequantize(quantized, view_of(product.rounded_weight, kN, kK));
  return product;
}

/// How many elements of `y` are further from x @ w.T than `share` of their terms' magnitudes.
int count_wrong(const std::vector<float>& y, const std::vector<float>& x,
                const std::vector<float>& w, double share) {
  int wrong = 0;
  for (std::int64_t i = 0; i < kM * kN; ++i) {
    double sum = 0;
    double magnitude = 0;
    for (std::int64_t k = 0; k < kK; ++k) {
      const double term = double{x[i / kN * kK + k]} * w[i % kN * kK + k];
      sum += term;
      magnitude += std::abs(term);
    }
    if (!(std::abs(y[i] - sum) <= share * magnitude)) ++wrong;
  }
  return wrong;
}

}  // namespace

int main() try {
  std::mt19937 engine;  // NOLINT(bugprone-random-generator-seed): every run has the same data.
  std::normal_distribution<float> normal;
  std::vector<float> x(kM * kK);
  std::vector<float> weight(kN * kK);
  for (float& value : x) value = normal(engine);
  for (float& value : weight) value = normal(engine);

  const Product product = multiply(view_of(x, kM, kK), view_of(weight, kN, kK));

  // Only float32's rounding separates it from the rounded weight's product, and 4-bit noise from
  // the original's.
  const int wrong = count_wrong(product.y, x, product.rounded_weight, (kK + 8) * 0x1p-23) +
                    count_wrong(product.y, x, weight, 0.05);
  std::printf("%d of %zu outputs are wrong\n", wrong, product.y.size());
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
