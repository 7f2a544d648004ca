#include <cmath>

#include "product.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Linear);

/// A format's name, or else a float type.
struct Kind {
  std::string_view format;
  Block block;
  bool has_zero_points = false;
  DType dtype = DType::float32;
};

constexpr Kind kInt8{"int8"};
constexpr Kind kFp8{"fp8_e4m3"};
constexpr Kind kBf16{.dtype = DType::bfloat16};
constexpr Kind kFp16{.dtype = DType::float16};
constexpr Kind kFp32{};

struct Sizes {
  int64_t m;
  int64_t n;
  int64_t k;
};

Quantized random_quantized(const Kind& kind, const Shape& shape, Random& random) {
  Quantized q(format_named(kind.format), shape, kind.block, kind.has_zero_points,
              random.pick(kSpacings));
  if (random.below(4) == 0) {
    q.global_scale.emplace(DType::float32, Shape{1, random.below(2) == 0 ? 1 : shape.rows, 1});
  }
  q.randomize(random);
  return q;
}

Matrix random_floats(DType dtype, const Shape& shape, Random& random) {
  const Matrix floats(dtype, shape, random.pick(kSpacings));
  floats.fill([&] { return random.normal(); });
  return floats;
}

/// Strides, global scales, the bias and the output's type are drawn at random too.
Product random_product(const Kind& x, const Kind& w, const Sizes& sizes, Random& random) {
  using Activations = decltype(Product::x);
  const Shape x_shape{1, sizes.m, sizes.k};
  Product product{.x = x.format.empty() ? Activations(random_floats(x.dtype, x_shape, random))
                                        : random_quantized(x, x_shape, random),
                  .w = random_quantized(w, {1, sizes.n, sizes.k}, random),
                  .out_dtype = random.below(2) == 0 ? DType::float32 : random.pick(kFloatTypes),
                  .out_spacing = random.below(2) == 0 ? Spacing::dense : Spacing::padded_rows};
  if (random.below(2) == 0) {
    product.bias = random_floats(random.pick(kFloatTypes), {1, 1, sizes.n}, random);
  }
  return product;
}

void check(const Kind& x, const Kind& w, std::initializer_list<Sizes> all_sizes, Random& random) {
  for (const Sizes& sizes : all_sizes) check_every_kernel(random_product(x, w, sizes, random));
}

constexpr std::array<std::array<Kind, 2>, 3> kOnePairForEachArithmetic{
    {{kInt8, kInt8}, {kBf16, kFp8}, {kFp32, kInt8}}};

// Tiles hold up to 6 tokens, panels 16 channels and groups 64. Runs are 4 columns, chunks 128 to
// 512, and a row-major weight is packed 2048 at a time. Blocks hold up to 512 tokens.
TEST_P(Linear, EveryTileAndTail) {
  Random random(1);
  for (const auto& [x, w] : kOnePairForEachArithmetic) {
    for (const int64_t m : {1, 2, 3, 4, 5, 6, 7, 13, 24, 25}) check(x, w, {{m, 65, 37}}, random);
    for (const int64_t n : {1, 15, 16, 17, 33, 63, 64, 129}) check(x, w, {{2, n, 70}}, random);
    for (const int64_t k : {1, 2, 3, 4, 5, 63, 64, 127, 129, 256, 257, 511, 512, 513, 2048, 2049}) {
      check(x, w, {{3, 17, k}}, random);
    }
    check(x, w, {{513, 65, 9}, {150, 20, 300}, {1, 200, 4101}, {9, 260, 530}}, random);
  }
}

TEST_P(Linear, EmptyProducts) {
  Random random(2);
  for (const auto& [x, w] : kOnePairForEachArithmetic) {
    check(x, w, {{0, 5, 8}, {5, 0, 8}, {3, 5, 0}}, random);
  }
}

TEST_P(Linear, EveryPairOfFormats) {
  Random random(3);
  for (const Format& w : formats()) {
    const Kind weight{w.name};
    for (const Kind& x : {kFp32, kFp16, kBf16}) {
      check(x, weight, {{1, 70, 45}, {2, 70, 45}, {3, 70, 45}, {4, 70, 45}, {7, 20, 300}}, random);
    }
    for (const Format& x : formats()) check({x.name}, weight, {{3, 33, 131}}, random);
  }
}

TEST_P(Linear, BlockScalesAndZeroPoints) {
  constexpr std::array kBlocks{Block::tensor(), Block::row(), Block{1, 32},
                               Block{128, 128}, Block{3, 96}, Block{1, 4},
                               Block{16, 1024}, Block{5, 7},  Block{24, Block::kWhole}};
  Random random(4);
  for (const Block& block : kBlocks) {
    for (const bool zero_points : {false, true}) {
      const Kind int8{"int8", block, zero_points};
      const Kind fp8{"fp8_e4m3", block};
      const Kind other{"int8", random.pick(kBlocks), zero_points && random.below(2) == 0};
      for (const auto& [x, w] : {std::array{int8, int8},
                                 {int8, other},
                                 {other, int8},
                                 {int8, kInt8},
                                 {kInt8, int8},
                                 {kBf16, int8},
                                 {kFp16, fp8},
                                 {int8, fp8},
                                 {fp8, fp8}}) {
        const bool is_deep = block.columns > 512 || random.below(4) == 0;
        check(
            x, w,
            {is_deep ? Sizes{1 + random.below(7), 18, 1101} : Sizes{1 + random.below(7), 131, 133}},
            random);
      }
    }
  }
}

TEST_P(Linear, ExtremeInt8SumsAreExact) {
  Random random(5);
  // The longest sum that int32 always holds, and one that it does not.
  for (const int64_t k : {1024, (1 << 17) - 1, (1 << 17) + 4}) {
    const Product product = random_product(kInt8, kInt8, {2, 2, k}, random);
    for (const Matrix& codes : {std::get<Quantized>(product.x).data, product.w.data}) {
      for (int64_t i = 0; i < codes.size(); ++i) codes.set(i, i < k ? 127 : -128);
    }
    check_every_kernel(product);
  }
}

// A row holds one code, at a place of its own, so each output shows how that code was decoded.
TEST_P(Linear, EveryWeightCodeHasItsValue) {
  constexpr int64_t kCodes = 256;
  constexpr int64_t kColumns = 7;
  for (const Format& format : formats()) {
    const Quantized w(format, {1, kCodes, kColumns}, Block::row(), false);
    w.data.fill([] { return 0; });
    w.scale.fill([] { return 1; });
    for (int code = 0; code < kCodes; ++code)
      w.data.set_bits(code * kColumns + code % kColumns, code);
    for (const DType dtype : kFloatTypes) {
      const Matrix x(dtype, {1, 1, kColumns});
      x.fill([] { return 1; });
      check_every_kernel({x, w});
    }
  }
}

TEST_P(Linear, NanReachesOnlyItsOwnRowOrColumn) {
  Random random(6);
  for (const Format& format : formats()) {
    const Kind blocks{format.name, {1, 32}};
    const Product product = random_product(blocks, blocks, {4, 20, 70}, random);
    product.w.scale.set(7, std::nan(""));
    std::get<Quantized>(product.x).data.set(139, std::nan(""));
    check_every_kernel(product);
  }
}

TEST_P(Linear, RoundingOnTheFlyEqualsQuantizingFirst) {
  Random random(7);
  for (const char* name : {"int8", "fp8_e4m3"}) {
    for (const Block& block : {Block::row(), Block{1, 128}}) {
      Product product = random_product(kBf16, {name, block}, {5, 40, 300}, random);
      const Matrix out = product.new_output();
      LinearArguments arguments = product.arguments(out);
      arguments.activations = ActivationRounding{&format_named(name)};
      run_linear(arguments, three_threads_);

      const Quantized x(format_named(name), {1, 5, 300}, block, false);
      quantize(std::get<View>(arguments.x), x.view(), {}, context_);
      product.x = x;
      EXPECT_TRUE(is_right(product, out));
    }
  }
}

TEST_P(Linear, TheUsualPairsRunOnTunedKernels) {
  Random random(8);
  const auto kernel = [&](const Kind& x, const Kind& w, int64_t m) {
    const Product product = random_product(x, w, {m, 16, 256}, random);
    return explain(product.arguments(product.new_output()), context_).kernel;
  };
  const std::string bf16 = GetParam() == "avx512" ? "cpu_bf16" : "cpu_fp32";
  EXPECT_EQ(kernel(kInt8, kInt8, 1), "cpu_int8_decode");
  EXPECT_EQ(kernel({"int8", {1, 32}}, {"int8", {1, 32}}, 64), "cpu_int8_prefill");
  EXPECT_EQ(kernel(kBf16, kInt8, 1), bf16 + "_decode");
  EXPECT_EQ(kernel({"fp8_e4m3", {1, 128}}, {"fp8_e4m3", {128, 128}}, 64), bf16 + "_prefill");
  EXPECT_EQ(kernel(kFp16, kFp8, 1), "cpu_fp32_decode");
  EXPECT_EQ(kernel(kBf16, {"int8", Block::row(), true}, 64), "cpu_fp32_prefill");
  EXPECT_EQ(kernel(kBf16, {"int8", {1, 7}}, 1), "cpu_generic");
}

TEST(Comparator, RejectsOneWrongOutput) {
  Random random(9);
  for (const auto& [x, w] : kOnePairForEachArithmetic) {
    Product product = random_product(x, w, {3, 20, 50}, random);
    product.out_dtype = DType::float32;
    const Matrix out = product.new_output();
    EXPECT_FALSE(is_right(product, out));
    run_linear(product.arguments(out), Threads(1));
    EXPECT_TRUE(is_right(product, out));
    out.set(59, out.value(59) * 1.001);
    EXPECT_FALSE(is_right(product, out));
  }
}

}  // namespace
}  // namespace tightbit::testing
