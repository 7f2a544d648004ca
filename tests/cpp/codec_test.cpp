// Each element conversion against the oracle, on every input that could round differently.
#include <algorithm>
#include <cmath>
#include <vector>

#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Codec);

Matrix every_pattern(DType dtype, int64_t columns = 0) {
  const int64_t count = int64_t{1} << (8 * size_of(dtype));
  const Matrix all(dtype, columns == 0 ? Shape{1, 1, count} : Shape{1, count / columns, columns});
  for (int64_t i = 0; i < all.size(); ++i) all.set_bits(i, i);
  return all;
}

/// Every multiple of 2^16 as fp32 bits, and both its neighbours. That holds each 8-bit code's
/// value and each midpoint between two.
Matrix fp32_boundaries() {
  const Matrix all(DType::float32, {1, 1, 3 << 16});
  for (int64_t i = 0; i < all.size(); ++i) all.set_bits(i, (i / 3 << 16) + i % 3 - 1);
  return all;
}

std::vector<Matrix> all_inputs() {
  return {every_pattern(DType::float16), every_pattern(DType::bfloat16), fp32_boundaries()};
}

Matrix scalar(DType dtype, double value) {
  const Matrix one(dtype, {1, 1, 1});
  one.set(0, value);
  return one;
}

/// Encodes `x` under the scales that `q` has, and compares each code with the oracle's.
void check_quotients(const Matrix& x, const Quantized& q, const Context& context) {
  quantize_static(x.view(), *q.format, {q.block, q.scale.view()}, q.data.view(), context);
  // The tests give all the blocks of a row one scale.
  for (int64_t first = 0; first < x.size(); first += q.shape.columns) {
    const auto scale = static_cast<float>(q.scale_of(q.block_of(first)));
    for (int64_t i = first; i < first + q.shape.columns; ++i) {
      ASSERT_EQ(q.code(i), nearest(*q.format, static_cast<float>(x.value(i)) / scale))
          << x.value(i) << " / " << scale << ' ' << q.format->name;
    }
  }
}

TEST(Oracle, KnowsThePublishedLimits) {
  EXPECT_EQ(largest_of(DType::float8_e4m3fn), 448);
  EXPECT_EQ(largest_of(DType::float8_e4m3fnuz), 240);
  EXPECT_EQ(largest_of(DType::float8_e5m2), 57344);
  EXPECT_EQ(largest_of(DType::float8_e5m2fnuz), 57344);
  EXPECT_EQ(largest_of(DType::float16), 65504);
  EXPECT_EQ(largest_of(format_named("mxfp4")), 6);
  EXPECT_EQ(largest_of(format_named("int4")), 7);
  EXPECT_EQ(nearest(format_named("nvfp4"), 5), nearest(format_named("nvfp4"), 3.5));
  EXPECT_EQ(nearest(format_named("nvfp4"), -0.25), 8);
  EXPECT_EQ(value_of(DType::float8_e4m3fn, 1), 0x1p-9);
  EXPECT_EQ(value_of(DType::float8_e5m2fnuz, 1), 0x1p-17);
  EXPECT_EQ(nearest(DType::float8_e4m3fn, 17), nearest(DType::float8_e4m3fn, 16));
  EXPECT_EQ(nearest(DType::float8_e4m3fn, 19), nearest(DType::float8_e4m3fn, 20));
  EXPECT_EQ(value_of(DType::float16, nearest(DType::float16, 65520)), HUGE_VAL);
}

TEST_P(Codec, CastRoundsToNearestEvenAndSaturates) {
  for (const Matrix& x : all_inputs()) {
    for (const DType dtype : {DType::float8_e4m3fn, DType::float8_e4m3fnuz, DType::float8_e5m2,
                              DType::float8_e5m2fnuz}) {
      const Matrix out(dtype, x.view().shape);
      cast(x.view(), out.view(), context_);
      for (int64_t i = 0; i < x.size(); ++i) {
        ASSERT_EQ(out.bits(i), nearest(dtype, x.value(i)))
            << x.value(i) << " to " << name_of(dtype);
      }
    }
  }
}

TEST_P(Codec, StaticScalesRoundTheFp32Quotient) {
  for (const Matrix& x : all_inputs()) {
    for (const Format& format : element_formats()) {
      // The second makes ties.
      for (const double scale : {-0.3, 2.0}) {
        const Quantized q(format, x.view().shape, Block::tensor(), false);
        for (int64_t i = 0; i < q.scale.size(); ++i) q.set_scale(i, scale);
        ASSERT_NO_FATAL_FAILURE(check_quotients(x, q, context_));
      }
    }
  }
}

// A row with a NaN or a huge value may leave the fast encoders, so these rows are short.
TEST_P(Codec, ShortRowsOfEvery16BitFloatRoundTheFp32Quotient) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const Matrix x = every_pattern(dtype, 64);
    for (const Format& format : element_formats()) {
      // A reciprocal of two floats misses a quotient by 0x1.fffffep0, and that makes a false tie.
      for (const double scale : {0x1p-127, 0x1p-120, 0x1.1p-60, 0x1p-9, 0.3, 1.0, 0x1.fffffep0, 3.0,
                                 0x1.fp59, 0x1p127}) {
        const Quantized q(format, x.view().shape, Block::row(), false);
        for (int64_t i = 0; i < q.scale.size(); ++i) q.set_scale(i, scale);
        if (q.scale_of(0) == 0) continue;  // The format's scales do not reach this far down.
        ASSERT_NO_FATAL_FAILURE(check_quotients(x, q, context_));
      }
    }
  }
}

// A long block of bf16 is encoded through a table for its scale. Each row has a scale of its own,
// and every magnitude from those that become zero to those that saturate.
TEST_P(Codec, LongRowsOfBf16RoundTheFp32Quotient) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kMantissas = 128;
  constexpr int64_t kColumns = 40 * kMantissas;
  Random random(1);
  for (const char* name : {"fp8_e4m3", "fp8_e4m3fnuz", "fp8_e5m2", "fp8_e5m2fnuz"}) {
    const Matrix x(DType::bfloat16, {1, kRows, kColumns});
    const Quantized q(format_named(name), x.view().shape, Block::row(), false);
    for (int64_t row = 0; row < kRows; ++row) {
      // Short significands make ties.
      const double significand = row < 16 ? 1 + row / 16.0 : 1 + std::abs(random.normal());
      const auto exponent = static_cast<int>(random.below(60)) - 30;
      q.set_scale(row, std::ldexp(significand, exponent));
      for (int64_t i = 0; i < kColumns; ++i) {
        const auto value =
            static_cast<double>(random.below(2) == 0 ? 1 : -1) * (kMantissas + i % kMantissas);
        x.set(row * kColumns + i,
              i % 1000 == 999
                  ? 0
                  : std::ldexp(value, exponent - 29 + static_cast<int>(i / kMantissas)));
      }
    }
    ASSERT_NO_FATAL_FAILURE(check_quotients(x, q, context_));
  }
}

TEST_P(Codec, Int8AddsAnyZeroPointAfterRounding) {
  const Matrix scale = scalar(DType::float32, 1);
  for (const Matrix& x : {fp32_boundaries(), every_pattern(DType::bfloat16, 64)}) {
    for (const double zero : {0.0, -128.0, 77.0, 16382.0, -32767.0, 0x1p21, 0x1p21 + 1, -0x1p31}) {
      const Matrix zero_point = scalar(DType::int32, zero);
      const Matrix out(DType::int8, x.view().shape);
      quantize_static(x.view(), format_named("int8"),
                      {Block::tensor(), scale.view(), zero_point.view()}, out.view(), context_);
      for (int64_t i = 0; i < x.size(); ++i) {
        const double rounded = std::isnan(x.value(i)) ? 0 : std::nearbyint(x.value(i));
        ASSERT_EQ(out.bits(i), nearest(DType::int8, rounded + zero)) << x.value(i) << " + " << zero;
      }
    }
  }
}

/// A row with every byte of codes under each of these scales, or under every scale that is a byte.
Quantized every_code_under_many_scales(const Format& format, bool has_other_scale_dtype,
                                       bool only_finite) {
  constexpr std::array kScales{1.0,  -0.37, 1.00390625, 0x1p-20, 0x1.3p-100, 0x1p-130,
                               1e33, 0.0,   700.0,      3e38,    HUGE_VAL,   double{NAN}};
  const bool in_bytes = format.scale_dtype == DType::uint8;
  const Shape shape{1, in_bytes ? 256 : std::ssize(kScales), has_nibbles(format) ? 512 : 256};
  const Quantized q(format, shape, Block::row(), false, Spacing::dense, has_other_scale_dtype);
  for (int64_t i = 0; i < q.data.size(); ++i) q.data.set_bits(i, i % 256);
  for (int64_t i = 0; only_finite && i < q.data.size(); ++i) {
    if (!std::isfinite(q.code_value(i))) q.data.set_bits(i, 0);
  }
  for (int64_t i = 0; i < q.scale.size(); ++i) {
    const int64_t row = i / q.scale.view().shape.columns;
    q.scale.set(i, in_bytes ? static_cast<double>(row) : kScales.at(row));
  }
  if (q.global_scale) q.global_scale->set(0, 0.7);
  return q;
}

TEST_P(Codec, DequantizeRoundsOnceAndSaturatesFiniteValues) {
  for (const Format& format : element_formats()) {
    for (const DType dtype : kFloatTypes) {
      // One code that is not finite takes its row off the fastest path.
      for (const bool only_finite : {false, true}) {
        if (only_finite && (dtype != DType::bfloat16 || has_nibbles(format))) continue;
        const Quantized q =
            every_code_under_many_scales(format, dtype == DType::float16, only_finite);
        const float global = q.global_scale ? static_cast<float>(q.global_scale->value(0)) : 1.0F;
        const Matrix out(dtype, q.shape);
        const Matrix expected(dtype, q.shape);
        dequantize(q.view(), out.view(), context_);
        for (int64_t i = 0; i < out.size(); ++i) {
          const auto scale = static_cast<float>(q.scale_of(q.block_of(i)));
          const double value = static_cast<float>(q.code_value(i)) * scale * global;
          const bool is_finite = std::isfinite(q.code_value(i)) && std::isfinite(scale);
          expected.set(
              i, is_finite ? std::clamp(value, -largest_of(dtype), largest_of(dtype)) : value);
        }
        ASSERT_TRUE(same(out, expected)) << format.name;
      }
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
