#include <algorithm>
#include <cmath>

#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Experts);

constexpr int kExperts = 4;

/// [E, N, K]
std::vector<double> values_of(const Quantized& w) {
  const Matrix out(DType::float32, w.shape);
  dequantize(w.view(), out.view());
  std::vector<double> values(out.size());
  for (int64_t i = 0; i < out.size(); ++i) values[i] = out.value(i);
  return values;
}

Quantized random_stack(const Format& format, int64_t rows, int64_t columns, Random& random) {
  const Matrix floats(DType::float32, {kExperts, rows, columns});
  floats.fill([&] { return random.normal() / std::sqrt(static_cast<double>(columns)); });
  Quantized w(format, floats.view().shape, Block::row(), false);
  const Memory workspace(quantize_workspace_bytes(floats.view(), w.view()));
  quantize(floats.view(), w.view(), {}, {.workspace = workspace.bytes()});
  return w;
}

/// A sum, and that of its terms' magnitudes.
struct Sum {
  double value = 0;
  double magnitude = 0;

  void add(double term) {
    value += term;
    magnitude += std::abs(term);
  }
};

TEST_P(Experts, EachGroupMeetsItsOwnExpertInAWorkspaceOfJustThatSize) {
  constexpr int64_t kN = 150;
  constexpr int64_t kK = 256;
  constexpr std::array<int32_t, kExperts> kEnds{1, 1, 40, 43};
  Random random(1);
  for (const Format& format : formats()) {
    const Quantized w = random_stack(format, kN, kK, random);
    const std::vector<double> values = values_of(w);
    const Packed packed(w.view(), context_);
    const Matrix x(DType::float32, {1, kEnds.back() + 2, kK}, Spacing::padded_rows);
    x.fill([&] { return random.normal(); });
    const Matrix out(DType::float32, {1, x.view().shape.rows, kN}, Spacing::padded_rows);
    const GroupedLinearArguments arguments{
        x.view(), {packed.view}, View::matrix(kEnds.data(), DType::int32, 1, kExperts), out.view()};
    const Memory workspace(grouped_linear_workspace_bytes(arguments, context_));
    grouped_linear(arguments, {.workspace = workspace.bytes(), .executor = &three_threads_});
    EXPECT_TRUE(out.gaps_are_intact() && workspace.margins_are_intact());
    for (int64_t i = 0; i < out.size(); ++i) {
      const int64_t expert = std::ranges::upper_bound(kEnds, i / kN) - kEnds.begin();
      Sum sum;
      for (int64_t k = 0; k < kK && expert < kExperts; ++k)
        sum.add(x.value(i / kN * kK + k) * values[(expert * kN + i % kN) * kK + k]);
      ASSERT_NEAR(out.value(i), sum.value, kK * 0x1p-23 * sum.magnitude) << format.name << ' ' << i;
    }
  }
}

TEST_P(Experts, TheBlockAddsTheChosenExpertsAndNoOthers) {
  constexpr int64_t kHidden = 64;
  constexpr int64_t kWidth = 32;
  constexpr int64_t kSlots = 3;
  constexpr std::array<int64_t, 9> kIds{2, 0, 2, -1, kExperts, int64_t{1} << 32, 3, 1, 0};
  constexpr int64_t kTokens = std::ssize(kIds) / kSlots;
  Random random(2);
  const Quantized gate_up = random_stack(format_named("mxfp4"), 2 * kWidth, kHidden, random);
  const Quantized down = random_stack(format_named("int8"), kHidden, kWidth, random);
  const Packed first(gate_up.view(), context_);
  const Packed second(down.view(), context_);
  const Matrix x(DType::float32, {1, kTokens, kHidden}, Spacing::transposed);
  const Matrix weights(DType::bfloat16, {1, kTokens, kSlots});
  for (const Matrix* floats : {&x, &weights}) floats->fill([&] { return random.normal(); });
  const Matrix out(DType::float32, x.view().shape, Spacing::padded_rows);
  const MoeArguments arguments{.x = x.view(),
                               .gate_up = {first.view},
                               .down = {second.view},
                               .ids = View::matrix(kIds.data(), DType::int64, kTokens, kSlots),
                               .weights = weights.view(),
                               .out = out.view()};
  EXPECT_THROW(moe(arguments, context_), ArgumentError);
  const Memory workspace(moe_workspace_bytes(arguments, context_));
  moe(arguments, {.workspace = workspace.bytes(), .executor = &three_threads_});
  EXPECT_TRUE(out.gaps_are_intact() && workspace.margins_are_intact());

  const std::vector<double> w1 = values_of(gate_up);
  const std::vector<double> w2 = values_of(down);
  std::vector<Sum> sums(out.size());
  for (int64_t pair = 0; pair < std::ssize(kIds); ++pair) {
    const int64_t expert = kIds[pair];
    const int64_t row = pair / kSlots * kHidden;
    const auto projected = [&](int64_t channel) {
      Sum sum;
      for (int64_t k = 0; k < kHidden; ++k)
        sum.add(x.value(row + k) * w1[(expert * 2 * kWidth + channel) * kHidden + k]);
      return sum.value;
    };
    for (int64_t i = 0; i < kWidth && expert >= 0 && expert < kExperts; ++i) {
      const double gate = projected(i);
      const double hidden = gate / (1 + std::exp(-gate)) * projected(kWidth + i);
      for (int64_t n = 0; n < kHidden; ++n)
        sums[row + n].add(weights.value(pair) * hidden * w2[(expert * kHidden + n) * kWidth + i]);
    }
  }
  for (int64_t i = 0; i < out.size(); ++i)
    ASSERT_NEAR(out.value(i), sums[i].value, 0x1p-17 * sums[i].magnitude) << i;
}

}  // namespace
}  // namespace tightbit::testing
