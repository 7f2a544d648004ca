#include <cmath>

#include "cpu/isa/targets.h"
#include "formats/registry.h"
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
constexpr Kind kInt4{"int4", {1, 128}};
constexpr Kind kNvfp4{"nvfp4"};
constexpr Kind kMxfp4{"mxfp4"};
constexpr Kind kQ4K{"q4_k"};
constexpr Kind kQ5{"q5_0"};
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
              random.pick(kSpacings), random.below(2) == 0);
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

/// Strides, global scales, the bias and the output's type are drawn at random too. K is raised
/// until both formats can hold it.
Product random_product(const Kind& x, const Kind& w, Sizes sizes, Random& random) {
  for (const std::string_view name : {x.format, w.format}) {
    if (!name.empty()) sizes.k = fitted(format_named(name), {1, 1, sizes.k}).columns;
  }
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

constexpr std::array<std::array<Kind, 2>, 8> kOnePairForEachArithmetic{{{kInt8, kInt8},
                                                                        {kBf16, kFp8},
                                                                        {kFp32, kInt8},
                                                                        {kInt8, kInt4},
                                                                        {kInt8, kNvfp4},
                                                                        {kInt8, {"nf4", {1, 64}}},
                                                                        {kBf16, kMxfp4},
                                                                        {kFp32, kInt4}}};

// Tiles hold up to 6 tokens, panels 16 channels and groups 64. Runs are 4 or 8 columns, chunks 128
// to 512, and a row-major weight is packed 2048 at a time. Blocks hold up to 512 tokens.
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

// Short enough for an emulator. K makes an even and an odd number of steps, and with blocks of 4 so
// does each segment.
TEST_P(Linear, EachMicroTileOnce) {
  Random random(1);
  const Kind blocks{"int8", {1, 32}};
  const auto check_tiles = [&](const Kind& x, const Kind& w, int64_t k) {
    for (int64_t m = 1; m <= cpu::kMaxTileTokens; ++m) check(x, w, {{m, 65, k}}, random);
  };
  for (const auto& [x, w] : kOnePairForEachArithmetic) check_tiles(x, w, 40);
  check_tiles(kInt8, kInt8, 36);
  check_tiles(blocks, blocks, 72);
  check_tiles(blocks, {"int8", {1, 4}}, 40);
  check_tiles(blocks, {"int4", {1, 32}, true}, 72);
  check_tiles(kInt8, {"int4", Block::row()}, 40);
  check(kInt8, kInt8, {{7, 17, 1028}}, random);
}

TEST_P(Linear, EmptyProducts) {
  Random random(2);
  for (const auto& [x, w] : kOnePairForEachArithmetic) {
    check(x, w, {{0, 5, 8}, {5, 0, 8}, {3, 5, 0}}, random);
  }
  check(kInt8, kQ4K, {{0, 5, 8}, {5, 0, 8}, {3, 5, 0}}, random);
}

TEST_P(Linear, EveryPairOfFormats) {
  Random random(3);
  for (const Format& w : element_formats()) {
    const Kind weight{w.name};
    for (const Kind& x : {kFp32, kFp16, kBf16, Kind{"int8", {1, 32}}}) {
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
      const Kind int4{"int4", block, zero_points};
      const Kind other{"int8", random.pick(kBlocks), zero_points && random.below(2) == 0};
      for (const auto& [x, w] : {std::array{int8, int8},
                                 {int8, other},
                                 {other, int8},
                                 {int8, kInt8},
                                 {kInt8, int8},
                                 {kBf16, int8},
                                 {kFp16, fp8},
                                 {int8, fp8},
                                 {fp8, fp8},
                                 {kInt8, int4},
                                 {Kind{"int8", block}, int4},
                                 {other, int4},
                                 {kBf16, int4},
                                 {int4, int4},
                                 {int8, kMxfp4}}) {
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

// Sums that are kept in 16 bits are longest where the scales do not change.
TEST_P(Linear, ExtremeNibbleSumsDoNotOverflow) {
  Random random(10);
  for (const Kind& w : {Kind{"int4"}, Kind{"int4", Block::row(), true}, kNvfp4, kMxfp4}) {
    const Product product = random_product(kInt8, w, {2, 16, 640}, random);
    const Matrix& x = std::get<Quantized>(product.x).data;
    for (int64_t i = 0; i < x.size(); ++i) x.set(i, i < 640 ? 127 : -128);
    for (int64_t i = 0; i < product.w.shape.count(); ++i) product.w.set_code(i, i / 640);
    if (product.w.zero_point) product.w.zero_point->set(0, 255);
    check_every_kernel(product);
  }
}

// A row holds one code, at a place of its own, so each output shows how that code was decoded.
// Where scales are bytes, each row has another.
TEST_P(Linear, EveryWeightCodeAndScaleHasItsValue) {
  constexpr int64_t kRows = 256;
  for (const Format& format : element_formats()) {
    const Quantized w(format, fitted(format, {1, kRows, 37}), Block::row(), false);
    const int64_t columns = w.shape.columns;
    for (int64_t i = 0; i < w.shape.count(); ++i) w.set_code(i, nearest(format, 0));
    for (int64_t i = 0; i < w.scale.size(); ++i) w.set_scale(i, 1);
    if (w.global_scale) w.global_scale->set(0, 1);
    for (int row = 0; row < kRows; ++row) {
      w.set_code(row * columns + row % 37, has_nibbles(format) ? row % 16 : row);
    }
    const auto check_all_activations = [&] {
      for (const DType dtype : kFloatTypes) {
        const Matrix x(dtype, {1, 1, columns});
        x.fill([] { return 1; });
        check_every_kernel({x, w});
      }
      const Quantized x(format_named("int8"), {1, 1, columns}, Block::row(), false);
      for (const Matrix& part : {x.data, x.scale}) part.fill([] { return 1; });
      check_every_kernel({x, w});
    };
    check_all_activations();
    if (format.scale_dtype != DType::uint8) continue;
    for (int row = 0; row < kRows; ++row) {
      // Under the least scale, 2 is still a normal bf16 value.
      w.set_code(row * columns + row % 37, nearest(format, 2));
      w.scale.set_bits(w.block_of(row * columns + row % 37), row);
    }
    check_all_activations();
  }
}

// One token decodes a run of 64 channels in a shorter way if all its codes are normal numbers. So
// each 64 rows hold one code among ones.
TEST_P(Linear, EveryFp8CodeAmongNormalOnesHasItsValue) {
  constexpr int64_t kCodes = 256;
  constexpr int64_t kColumns = 4;
  constexpr int64_t kPlaces = 64 * kColumns;
  const Format& format = format_named("fp8_e4m3");
  const Quantized w(format, {1, kCodes * 64, kColumns}, Block::tensor(), false);
  const uint32_t one = nearest(format, 1);
  for (int64_t i = 0; i < w.shape.count(); ++i) w.set_code(i, one);
  for (int code = 0; code < kCodes; ++code) w.set_code(code * kPlaces + code * 37 % kPlaces, code);
  w.set_scale(0, 1);
  const Matrix x(DType::float32, {1, 1, kColumns});
  x.fill([] { return 1; });
  check_every_kernel({x, w});
}

TEST_P(Linear, NanReachesOnlyItsOwnRowOrColumn) {
  Random random(6);
  for (const Format& format : element_formats()) {
    const Kind blocks{format.name, {1, 32}};
    const Product product = random_product(blocks, blocks, {4, 20, 70}, random);
    const auto& x = std::get<Quantized>(product.x);
    product.w.set_scale(7, std::nan(""));
    x.set_code(139, nearest(format, std::nan("")));
    x.set_scale(x.scale.size() - 1, std::nan(""));
    check_every_kernel(product);
  }
}

// With GGUF's blocks a chunk is 256 columns. Blocks of 32 may leave the last one short.
TEST_P(Linear, GgufOnEveryTileAndTail) {
  Random random(11);
  for (const Format& format : gguf_formats()) {
    SCOPED_TRACE(format.name);
    for (const Kind& x : {Kind{"int8", {1, 128}}, kBf16}) {
      for (const int64_t m : {1, 2, 3, 4, 5, 6}) check(x, {format.name}, {{m, 65, 32}}, random);
      check(x, {format.name}, {{7, 17, 288}, {1, 3, 2080}}, random);
    }
  }
  for (const Kind& x : {kInt8, kFp32, kFp16}) {
    for (const int64_t n : {1, 15, 16, 33, 64, 129}) check(x, kQ5, {{2, n, 96}}, random);
    check(x, kQ5, {{513, 65, 32}, {1, 200, 2272}}, random);
    check(x, kQ4K, {{37, 130, 512}}, random);
  }
}

TEST_P(Linear, GgufWithEveryKindOfActivations) {
  Random random(12);
  for (const Kind& w : {kQ4K, kQ5, Kind{"q6_k"}, Kind{"q4_1"}}) {
    SCOPED_TRACE(w.format);
    for (const Format& x : formats()) check({x.name}, w, {{3, 5, 131}}, random);
    for (const Block& block : {Block::tensor(), Block::row(), Block{1, 32}, Block{2, 64},
                               Block{1, 96}, Block{1, 256}, Block{1, 512}, Block{2, 7}}) {
      for (const Kind& x : {Kind{"int8", block}, {"int8", block, true}, {"fp8_e4m3", block}})
        check(x, w, {{1 + random.below(7), 5, 544}}, random);
    }
  }
}

/// Each row has one code throughout, under the least or the greatest bits of a sub-scale.
template <class F>
void make_extreme(const Quantized& w) {
  const auto set = [&](int64_t row, const gguf::Field& field, uint32_t number) {
    gguf::write(static_cast<uint8_t*>(w.data.view().data) + row * w.data.view().strides.row, field,
                number);
  };
  const auto end = []<class Number>(Number, bool is_last) {
    return is_last ? (1U << Number::kBits) - 1 : 0;
  };
  constexpr uint32_t kCodeFlip = std::is_same_v<typename F::Code, gguf::SignedByte> ? 0x80 : 0;
  const gguf::StandardRow<F> fields;
  for (int64_t row = 0; row < w.shape.rows; ++row) {
    for (int64_t i = 0; i < w.shape.columns; ++i) {
      set(row, fields.code(i), end(typename F::Code{}, row % 2 == 1) ^ kCodeFlip);
      set(row, fields.sub_scale(i / F::kGroup),
          end(typename F::SubScale{}, row / 2 == 1) ^ F::SubScale::kFlip);
    }
  }
}

TEST_P(Linear, ExtremeGgufSumsDoNotOverflow) {
  Random random(13);
  for (const Format& format : gguf_formats()) {
    SCOPED_TRACE(format.name);
    Product product = random_product(kInt8, {format.name}, {2, 4, 512}, random);
    product.w = Quantized(format, product.w.shape, {}, false);
    product.w.randomize(random);
    visit_gguf(format.id, [&]<class F>(F) { make_extreme<F>(product.w); });
    const Matrix& x = std::get<Quantized>(product.x).data;
    for (int64_t i = 0; i < x.size(); ++i) x.set(i, i < 512 ? 127 : -128);
    check_every_kernel(product);
  }
}

// Each token is one column of the identity, so each output shows how one weight was decoded.
TEST_P(Linear, EveryGgufWeightHasItsValue) {
  constexpr int64_t kColumns = 256;
  Random random(14);
  const Quantized codes(format_named("int8"), {1, kColumns, kColumns}, Block::tensor(), false);
  const Matrix floats(DType::bfloat16, codes.shape);
  codes.scale.set(0, 1);
  for (int64_t i = 0; i < floats.size(); ++i) {
    for (const Matrix& x : {codes.data, floats}) x.set(i, i / kColumns == i % kColumns ? 1 : 0);
  }
  for (const Format& format : gguf_formats()) {
    const Quantized w(format, {1, 17, kColumns}, {}, false);
    w.randomize(random);
    for (const Product& product : {Product{codes, w}, Product{floats, w}}) {
      const Matrix out = product.new_output();
      run_linear(product.arguments(out), one_thread_);
      EXPECT_TRUE(is_right(product, out)) << format.name;
    }
  }
}

std::vector<Kind> weights_that_split_a_token() {
  std::vector<Kind> all{kInt4, {"int4", {1, 8}, true}, {"int4", Block::row()}, kNvfp4, kMxfp4};
  for (const Format& format : gguf_formats()) all.push_back({format.name});
  return all;
}

// One token is split into 16-bit integers under a shared power of two, and strays that do not fit.
TEST_P(Linear, OneTokenOfAnyRangeIsNotRounded) {
  Random random(15);
  for (const Kind& w : weights_that_split_a_token()) {
    SCOPED_TRACE(w.format);
    // One value in `every` has an exponent from this range. Many strays are left to fp32.
    struct Spread {
      Kind x;
      int every;
      int least;
      int binades;
    };
    for (const Spread& spread : {Spread{kBf16, 1, 0, 1},
                                 {kBf16, 12, -24, 36},
                                 {kBf16, 12, -100, 8},
                                 {kBf16, 1, -12, 24},
                                 {kBf16, 1, -58, 1},
                                 {kBf16, 1, 70, 8},
                                 {kFp16, 24, -26, 36}}) {
      Product product = random_product(spread.x, w, {1, 70, 600}, random);
      product.out_dtype = DType::float32;
      std::get<Matrix>(product.x).fill([&] {
        const int exponent = spread.least + static_cast<int>(random.below(spread.binades));
        return std::ldexp(random.normal(), random.below(spread.every) == 0 ? exponent : 0);
      });
      check_every_kernel(product);
    }
  }
}

// The weight is zero but for one column, so no larger product hides an error in that one's.
TEST_P(Linear, EachValueOfOneTokenIsExact) {
  constexpr int64_t kColumns = 512;
  Random random(16);
  for (const Kind& kind : {kNvfp4, kMxfp4, kInt4}) {
    const Format& format = format_named(kind.format);
    const Quantized w(format, {1, kColumns, kColumns}, format.default_block, false);
    w.randomize(random);
    for (int64_t i = 0; i < w.shape.count(); ++i) {
      if (i / kColumns != i % kColumns) w.set_code(i, nearest(format, 0));
    }
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      const Matrix x(dtype, {1, 1, kColumns});
      // Every bf16 significand of both signs at the top of the digits' range, and some at its foot.
      for (const int exponent : {-7, -14, -15}) {
        for (int i = 0; i < kColumns; ++i) {
          const int significand = (128 + i / 4) * (i % 2 == 0 ? 1 : -1);
          x.set(i, std::ldexp(significand, i % 4 < 2 || i % 3 != 0 ? -7 : exponent));
        }
        check_every_kernel({x, w});
      }
    }
  }
}

TEST_P(Linear, OneTokenKeepsItsInfinityOrNan) {
  Random random(17);
  for (const Kind& w : {kInt4, kNvfp4, kMxfp4, kQ5, Kind{"q6_k"}}) {
    for (const double value : {HUGE_VAL, -HUGE_VAL, std::nan("")}) {
      const Product product = random_product(kBf16, w, {1, 20, 300}, random);
      std::get<Matrix>(product.x).set(random.below(300), value);
      check_every_kernel(product);
    }
  }
}

TEST_P(Linear, RoundingOnTheFlyEqualsQuantizingFirst) {
  Random random(7);
  struct Case {
    Kind w;
    /// With the block that it gets by default.
    Kind x;
  };
  constexpr Kind kInt8Blocks{"int8", {1, 128}};
  constexpr Kind kFp8Blocks{"fp8_e4m3", {1, 128}};
  for (const auto& [w, rounding] : {Case{kInt8, kInt8},
                                    {kInt8Blocks, kInt8Blocks},
                                    {kFp8, kFp8},
                                    {kFp8Blocks, kFp8Blocks},
                                    {kInt4, kInt8Blocks},
                                    {kNvfp4, kInt8Blocks},
                                    {kQ5, kInt8Blocks},
                                    {kNvfp4, kNvfp4},
                                    {kMxfp4, {"mxfp8"}}}) {
    const Format& format = format_named(rounding.format);
    Product product = random_product(kBf16, w, {5, 40, 320}, random);
    const Matrix out = product.new_output();
    LinearArguments arguments = product.arguments(out);
    arguments.activations = ActivationRounding{&format};
    run_linear(arguments, three_threads_);

    const Quantized x(format, {1, 5, 320}, rounding.block, false);
    quantize(std::get<View>(arguments.x), x.view(), {}, context_);
    product.x = x;
    EXPECT_TRUE(is_right(product, out)) << rounding.format << " by " << w.format;
  }
}

TEST_P(Linear, TheUsualPairsRunOnTunedKernels) {
  Random random(8);
  const auto kernel = [&](const Kind& x, const Kind& w, int64_t m) {
    const Product product = random_product(x, w, {m, 16, 256}, random);
    return explain(product.arguments(product.new_output()), context_).kernel;
  };
  const bool has_bf16 = GetParam() == "avx512";
  const std::string bf16 =
      has_bf16 && !cpu::processor().has_slow_bf16_dots ? "cpu_bf16" : "cpu_fp32";
  const bool uses_limbs = GetParam() != "portable";
  const bool has_byte_dot = GetParam() != "avx2" && GetParam() != "neon";
  const std::string one_token = uses_limbs ? "cpu_limb_decode" : bf16 + "_decode";
  EXPECT_EQ(kernel(kInt8, kInt8, 1), "cpu_int8_decode");
  EXPECT_EQ(kernel({"int8", {1, 32}}, {"int8", {1, 32}}, 64), "cpu_int8_prefill");
  EXPECT_EQ(kernel(kBf16, kInt8, 1), bf16 + "_decode");
  EXPECT_EQ(kernel(kBf16, kFp8, 1), has_bf16 ? "cpu_bf16_decode" : "cpu_fp32_decode");
  EXPECT_EQ(kernel({"fp8_e4m3", {1, 128}}, {"fp8_e4m3", {128, 128}}, 64), bf16 + "_prefill");
  for (const Kind& w : {kInt4, kNvfp4, kMxfp4}) {
    EXPECT_EQ(kernel(kInt8, w, 1), "cpu_int8_decode");
    EXPECT_EQ(kernel({"int8", {1, 128}}, w, 64), "cpu_int8_prefill");
    EXPECT_EQ(kernel(kBf16, w, 1), one_token);
    EXPECT_EQ(kernel(kBf16, w, 2), bf16 + "_decode");
    EXPECT_EQ(kernel(w, w, 64), bf16 + "_prefill");
  }
  for (const Format& format : gguf_formats()) {
    const Kind w{format.name};
    EXPECT_EQ(kernel(kInt8, w, 1), "cpu_int8_decode");
    EXPECT_EQ(kernel({"int8", {1, 32}}, w, 64), "cpu_int8_prefill");
    const bool has_small_levels = format.name != "q8_0" && !format.name.starts_with("iq4");
    EXPECT_EQ(kernel(kBf16, w, 1), has_small_levels || has_byte_dot ? one_token : bf16 + "_decode");
    EXPECT_EQ(kernel(kBf16, w, 2), bf16 + "_decode");
    EXPECT_EQ(kernel(kFp8, w, 64), bf16 + "_prefill");
    EXPECT_EQ(kernel({"int8", {1, 7}, true}, w, 1), "cpu_fp32_decode");
  }
  EXPECT_EQ(kernel(kInt8, {"int4", {1, 32}, true}, 1), "cpu_int8_decode");
  EXPECT_EQ(kernel(kBf16, {"int4", {1, 32}, true}, 1), uses_limbs ? one_token : "cpu_fp32_decode");
  EXPECT_EQ(kernel(kBf16, {"mxfp8"}, 1), kernel(kBf16, kFp8, 1));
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
    // Not one whose products happen to cancel.
    const int wrong = std::abs(out.value(58)) > std::abs(out.value(59)) ? 58 : 59;
    // Under INT8 activations NF4's levels are rounded, so its bound is wider.
    out.set(wrong, out.value(wrong) * (w.format == "nf4" ? 1.01 : 1.001));
    EXPECT_FALSE(is_right(product, out));
  }
}

}  // namespace
}  // namespace tightbit::testing
