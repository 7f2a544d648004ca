// Each element conversion against the oracle, on every input that could round differently.
#include <algorithm>
#include <cmath>
#include <vector>

#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Codec);

Matrix every_pattern(DType dtype) {
  const Matrix all(dtype, {1, 1, int64_t{1} << (8 * size_of(dtype))});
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

TEST(Oracle, KnowsThePublishedLimits) {
  EXPECT_EQ(largest_of(DType::float8_e4m3fn), 448);
  EXPECT_EQ(largest_of(DType::float8_e4m3fnuz), 240);
  EXPECT_EQ(largest_of(DType::float8_e5m2), 57344);
  EXPECT_EQ(largest_of(DType::float8_e5m2fnuz), 57344);
  EXPECT_EQ(largest_of(DType::float16), 65504);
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
  const Matrix scale = scalar(DType::float32, -0.3);
  for (const Matrix& x : all_inputs()) {
    for (const Format& format : formats()) {
      const Matrix out(format.data_dtype, x.view().shape);
      quantize_static(x.view(), format, {Block::tensor(), scale.view()}, out.view(), context_);
      for (int64_t i = 0; i < x.size(); ++i) {
        const float quotient = static_cast<float>(x.value(i)) / -0.3F;
        ASSERT_EQ(out.bits(i), nearest(format.data_dtype, quotient))
            << x.value(i) << ' ' << format.name;
      }
    }
  }
}

TEST_P(Codec, Int8AddsAnyZeroPointAfterRounding) {
  const Matrix x = fp32_boundaries();
  const Matrix scale = scalar(DType::float32, 1);
  for (const double zero : {0.0, -128.0, 77.0, 0x1p21, 0x1p21 + 1, -0x1p31}) {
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

TEST_P(Codec, DequantizeRoundsOnceAndSaturatesFiniteValues) {
  for (const Format& format : formats()) {
    Quantized q(format, {1, 1, 256}, Block::tensor(), false);
    q.data = every_pattern(format.data_dtype);
    for (const float scale : {1.0F, -0.37F, 1.00390625F, 0x1p-20F, 0x1p-130F, 0.0F, 700.0F, 3e38F,
                              HUGE_VALF, std::nanf("")}) {
      q.scale.set(0, scale);
      for (const DType dtype : kFloatTypes) {
        const Matrix out(dtype, {1, 1, 256});
        const Matrix expected(dtype, {1, 1, 256});
        dequantize(q.view(), out.view(), context_);
        for (int64_t i = 0; i < 256; ++i) {
          const double value = static_cast<float>(q.data.value(i)) * scale;
          const bool is_finite = std::isfinite(q.data.value(i)) && std::isfinite(scale);
          expected.set(
              i, is_finite ? std::clamp(value, -largest_of(dtype), largest_of(dtype)) : value);
        }
        ASSERT_TRUE(same(out, expected)) << format.name << " under " << scale;
      }
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
