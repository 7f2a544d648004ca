#include <algorithm>
#include <array>
#include <cmath>

#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Decoder);

Matrix& randomized(Matrix& matrix, Random& random) {
  matrix.fill([&] { return random.normal(); });
  return matrix;
}

Quantized random_weight(const char* format, int64_t rows, int64_t columns, Random& random) {
  Matrix floats(DType::float32, {1, rows, columns});
  randomized(floats, random);
  Quantized w(format_named(format), floats.view().shape, Block::row(), false);
  const Memory workspace(quantize_workspace_bytes(floats.view(), w.view()));
  quantize(floats.view(), w.view(), {}, {.workspace = workspace.bytes()});
  return w;
}

TEST_P(Decoder, FusedLinearEqualsItsStepsInAWorkspaceOfJustThatSize) {
  constexpr int64_t kM = 5;
  constexpr int64_t kN = 37;
  constexpr int64_t kK = 96;
  Random random(1);
  Matrix x(DType::float32, {1, kM, kK}, Spacing::padded_rows);
  Matrix weight(DType::float32, {1, 1, kK});
  Matrix residual(DType::float32, {1, kM, kN}, Spacing::padded_rows);
  const Norm norm{randomized(weight, random).view(), 1e-3F, 1.0F};
  const Packed gate(random_weight("q4_0", kN, kK, random).view(), context_);
  const Packed up(random_weight("int8", kN, kK, random).view(), context_);
  const std::array projections{Projection{gate.view}, Projection{up.view}};
  const Matrix out(DType::float32, {1, kM, kN}, Spacing::padded_rows);
  const FusedLinearArguments arguments{.x = randomized(x, random).view(),
                                       .projections = projections,
                                       .out = out.view(),
                                       .norm = norm,
                                       .activation = Activation{Activation::Function::relu},
                                       .residual = randomized(residual, random).view(),
                                       .residual_scale = 0.5F};
  EXPECT_THROW(fused_linear(arguments, context_), ArgumentError);
  const Memory workspace(fused_linear_workspace_bytes(arguments, context_));
  fused_linear(arguments, {.workspace = workspace.bytes(), .executor = &three_threads_});
  EXPECT_TRUE(out.gaps_are_intact() && workspace.margins_are_intact());

  const Matrix normalized(DType::float32, {1, kM, kK});
  rms_norm(x.view(), norm, normalized.view(), context_);
  const Matrix gates(DType::float32, {1, kM, kN});
  const Matrix ups(DType::float32, {1, kM, kN});
  for (const auto& [w, product] : {std::pair{&gate, &gates}, std::pair{&up, &ups}}) {
    const LinearArguments step{View(normalized.view()), w->view, product->view()};
    const Memory own(linear_workspace_bytes(step, context_));
    linear(step, {.workspace = own.bytes(), .executor = &three_threads_});
  }
  for (int64_t i = 0; i < out.size(); ++i) {
    const double added = 0.5 * std::max<double>(gates.value(i), 0) * ups.value(i);
    ASSERT_NEAR(out.value(i), residual.value(i) + added,
                0x1p-22 * (std::abs(added) + std::abs(residual.value(i))))
        << i;
  }
}

TEST_P(Decoder, UnderBatchInvarianceARowAloneHasItsBitsInTheBatch) {
  constexpr int64_t kM = 40;
  constexpr int64_t kN = 37;
  constexpr int64_t kK = 1024;
  Random random(3);
  Matrix x(DType::bfloat16, {1, kM, kK});
  randomized(x, random);
  const Packed w(random_weight("q4_0", kN, kK, random).view(), context_);
  const auto multiply = [&](const Matrix& out) {
    View rows = x.view();
    rows.shape.rows = out.view().shape.rows;
    const LinearArguments arguments{rows, w.view, out.view()};
    Context context{.executor = &three_threads_, .batch_invariant = true};
    const Memory workspace(linear_workspace_bytes(arguments, context));
    context.workspace = workspace.bytes();
    linear(arguments, context);
  };
  const Matrix whole(DType::float32, {1, kM, kN});
  const Matrix alone(DType::float32, {1, 1, kN});
  multiply(whole);
  multiply(alone);
  for (int64_t i = 0; i < kN; ++i) ASSERT_EQ(alone.value(i), whole.value(i)) << i;
}

TEST_P(Decoder, TopkSoftmaxTakesTheLargestFirstAndTheEarlierOfTwoThatTie) {
  const std::array logits{0.0F, 2.0F, -1.0F, 3.0F, 2.0F};
  std::array<int64_t, 2> ids{};
  std::array<float, 2> weights{};
  topk_softmax({View::matrix(logits.data(), DType::float32, 1, 5),
                MutableView::matrix(ids.data(), DType::int64, 1, 2),
                MutableView::matrix(weights.data(), DType::float32, 1, 2)},
               context_);
  EXPECT_EQ(ids, (std::array<int64_t, 2>{3, 1}));
  EXPECT_NEAR(weights[0], 1 / (1 + std::exp(-1.0)), 1e-6);
  EXPECT_NEAR(weights[1], 1 / (1 + std::exp(1.0)), 1e-6);
}

TEST_P(Decoder, AQuarterTurnSwapsTheHalvesOfQueriesAndKeys) {
  constexpr int64_t kTokens = 3;
  constexpr int64_t kSize = 22;
  constexpr int64_t kPairs = 9;
  Random random(2);
  Matrix qkv(DType::bfloat16, {1, kTokens, 3 * kSize}, Spacing::padded_rows);
  const Matrix cos(DType::bfloat16, {1, kTokens, kPairs});
  const Matrix sin(DType::bfloat16, {1, kTokens, kPairs});
  cos.fill([] { return 0.0; });
  sin.fill([] { return 1.0; });
  const auto head = [] {
    return Matrix(DType::bfloat16, {1, kTokens, kSize}, Spacing::padded_rows);
  };
  const std::array heads{head(), head(), head()};
  rotary_embedding({.qkv = randomized(qkv, random).view(),
                    .cos = cos.view(),
                    .sin = sin.view(),
                    .rotary_size = 2 * kPairs,
                    .queries = {heads[0].view(), 1},
                    .keys = {heads[1].view(), 1},
                    .values = {heads[2].view(), 1}},
                   context_);
  for (int64_t i = 0; i < qkv.size(); ++i) {
    const int64_t column = i % kSize;
    const int64_t kind = i / kSize % 3;
    double expected = qkv.value(i);
    if (kind < 2 && column < 2 * kPairs)
      expected = column < kPairs ? -qkv.value(i + kPairs) : qkv.value(i - kPairs);
    ASSERT_EQ(heads[kind].value(i / (3 * kSize) * kSize + column), expected) << i;
  }
  EXPECT_TRUE(std::ranges::all_of(heads, &Matrix::gaps_are_intact));
}

}  // namespace
}  // namespace tightbit::testing
