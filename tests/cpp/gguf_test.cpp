// GGUF's blocks: their descriptions, the encoders' rules and errors, and arbitrary bytes.
// quantize_test.cpp compares the vector kernels with the reference on every shape and spacing.
#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "ops/jobs.h"
#include "reference/kernels.h"
#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Gguf);

constexpr std::array kRules{ScaleRule::absmax, ScaleRule::mse};
constexpr std::array kPlainFormats{"q4_0", "q4_1", "q5_0", "q5_1", "q8_0"};

/// Encodes and decodes, and checks on the way that the bytes are those of the scalar definition.
Matrix round_trip(const Matrix& x, const Format& format, ScaleRule rule, const Context& context) {
  const Shape& shape = x.view().shape;
  const Quantized q(format, shape, {}, false);
  const Quantized expected(format, shape, {}, false);
  quantize(x.view(), q.view(), {rule}, context);
  reference::quantize(ops::quantize_job(x.view(), expected.view(), {.rule = rule}, false),
                      Threads(1));
  EXPECT_TRUE(same(q, expected)) << format.name;
  const Matrix out(DType::float32, shape);
  dequantize(q.view(), out.view(), context);
  return out;
}

double squared_error(const Matrix& x, const Matrix& out, int64_t first, int64_t count) {
  double sum = 0;
  for (int64_t i = first; i < first + count; ++i) sum += std::pow(out.value(i) - x.value(i), 2);
  return sum;
}

double relative_error(const Matrix& x, const Matrix& out) {
  double squares = 0;
  for (int64_t i = 0; i < x.size(); ++i) squares += x.value(i) * x.value(i);
  return std::sqrt(squared_error(x, out, 0, x.size()) / squares);
}

Matrix filled(int64_t rows, const std::function<double()>& next) {
  const Matrix x(DType::float32, {1, rows, 256});
  x.fill(next);
  return x;
}

template <class F>
void check_description() {
  std::vector<int> owners(F::kBytes * 8);
  const auto claim = [&](const gguf::Field& field, int bits) {
    EXPECT_EQ(field.low.count + field.high.count, bits);
    for (const gguf::Bits& piece : {field.low, field.high}) {
      EXPECT_LE(piece.shift + piece.count, 8);
      for (int i = 0; i < piece.count; ++i) ++owners.at(piece.byte * 8 + piece.shift + i);
    }
  };
  claim(F::scale(), 16);
  claim(F::min(), gguf::kHasOffset<F> ? 16 : 0);
  for (int group = 0; group < F::kGroups; ++group) {
    claim(F::sub_scale(group), F::SubScale::kBits);
    claim(F::sub_min(group), gguf::kHasOffset<F> ? F::SubScale::kBits : 0);
  }
  for (int i = 0; i < F::kValues; ++i) claim(F::code(i), F::Code::kBits);
  EXPECT_EQ(owners, std::vector<int>(owners.size(), 1));
}

TEST(GgufDescriptions, GiveEachBitToExactlyOneField) {
  for (const Format& format : gguf_formats()) {
    SCOPED_TRACE(format.name);
    visit_gguf(format.id, []<class F>(F) { check_description<F>(); });
  }
}

/// ggml's rule for the 32 values from `first`, written out again. Gives what they decode to.
std::vector<float> plain_rule(std::string_view name, const Matrix& x, int64_t first) {
  std::vector<float> values(32);
  for (int i = 0; i < 32; ++i) values[i] = static_cast<float>(x.value(first + i));
  const auto stored = [](float number) {
    return static_cast<float>(value_of(DType::float16, nearest(DType::float16, number)));
  };
  const auto [lowest, highest] = std::ranges::minmax(values);
  const float peak = std::ranges::max(values, {}, [](float value) { return std::abs(value); });
  const float top = name.starts_with("q4") ? 15.0F : 31.0F;
  const float half = (top + 1) / 2;
  const bool has_min = name.ends_with("_1");
  const float step = name == "q8_0" ? std::abs(peak) / 127
                     : has_min      ? (highest - lowest) / top
                                    : peak / -half;
  const float inverse = 1 / step;
  for (float& value : values) {
    if (name == "q8_0") {
      value = stored(step) * std::round(value * inverse);
    } else if (has_min) {
      value = stored(step) * std::trunc((value - lowest) * inverse + 0.5F) + stored(lowest);
    } else {
      value = stored(step) * (std::min(std::trunc(value * inverse + (half + 0.5F)), top) - half);
    }
  }
  return values;
}

TEST_P(Gguf, AbsmaxIsGgmlsRuleInTheSmallFormats) {
  Random random(1);
  const Matrix x = filled(24, [&] { return random.normal(); });
  // Steps of one, with ties, numbers just short of ties, and peaks of both signs.
  int64_t next = 0;
  for (const double peak : {8.0, 16.0, 7.5, 15.5, 127.0}) {
    for (int i = 0; i < 512; ++i, ++next) {
      const auto tie = static_cast<float>(random.below(29) - 14) / 2;
      const double sign = random.below(2) == 0 ? 1 : -1;
      x.set(next, i % 8 == 3 ? sign * peak : i % 2 == 0 ? tie : std::nextafter(tie, 0.0F));
    }
  }
  for (const char* name : kPlainFormats) {
    const Matrix out = round_trip(x, format_named(name), ScaleRule::absmax, context_);
    for (int64_t first = 0; first < x.size(); first += 32) {
      const std::vector<float> expected = plain_rule(name, x, first);
      for (int i = 0; i < 32; ++i) ASSERT_EQ(out.value(first + i), expected[i]) << name << ' ' << i;
    }
  }
}

TEST_P(Gguf, SearchesHaveLessErrorThanGgmls) {
  // On standard normal weights.
  const std::map<std::string_view, double> ggml{
      {"q4_0", 0.0857},  {"q4_1", 0.0781}, {"q5_0", 0.0426},   {"q5_1", 0.0378},
      {"q8_0", 0.00534}, {"q2_k", 0.296},  {"q3_k", 0.151},    {"q4_k", 0.0712},
      {"q5_k", 0.0360},  {"q6_k", 0.0177}, {"iq4_nl", 0.0760}, {"iq4_xs", 0.0766}};
  Random random(2);
  for (const double size : {1.0, 0.002, 900.0}) {
    const Matrix x = filled(128, [&] { return random.normal() * size; });
    for (const Format& format : gguf_formats()) {
      EXPECT_LT(relative_error(x, round_trip(x, format, ScaleRule::mse, context_)),
                ggml.at(format.name))
          << format.name << " at " << size;
    }
  }
}

TEST_P(Gguf, MseIsNeverWorseThanAbsmaxOnABlock) {
  Random random(3);
  const std::array<std::function<double()>, 6> sources{
      [&] { return random.normal(); },
      [&] { return random.normal() / random.normal(); },
      [&] { return 1000 + random.normal() * 0.01; },
      [&] { return static_cast<double>(random.below(16) - 8); },
      [&] { return random.normal() * 3e-7; },
      [&] { return random.normal() * 4e5; }};
  for (const auto& source : sources) {
    const Matrix x = filled(8, source);
    for (const Format& format : gguf_formats()) {
      const Matrix standard = round_trip(x, format, ScaleRule::absmax, context_);
      const Matrix searched = round_trip(x, format, ScaleRule::mse, context_);
      for (int64_t first = 0; first < x.size(); first += format.block_size) {
        ASSERT_LE(squared_error(x, searched, first, format.block_size),
                  squared_error(x, standard, first, format.block_size))
            << format.name << ' ' << first;
      }
    }
  }
}

TEST_P(Gguf, ConstantAndOneSidedBlocksAreKept) {
  Random random(4);
  for (const Format& format : gguf_formats()) {
    for (const ScaleRule rule : kRules) {
      for (const double sign : {1.0, -1.0}) {
        const Matrix constant = filled(1, [&] { return sign * 0.37; });
        EXPECT_LT(relative_error(constant, round_trip(constant, format, rule, context_)), 0x1p-9)
            << format.name;
        // Rounding to the nearest of four even levels from 0 to 1 gives a sixth.
        const Matrix even =
            filled(4, [&] { return sign * static_cast<double>(random.below(999)); });
        EXPECT_LT(relative_error(even, round_trip(even, format, rule, context_)), 1.0 / 6)
            << format.name;
      }
    }
  }
}

TEST_P(Gguf, FiniteValuesOfAnySizeStayFiniteAndZerosStayZero) {
  constexpr std::array kSizes{0.0,  -0.0, 1e-44, 1e-39, 1e-30, 1e-20, 1e-9, 1e-7,
                              1e-5, 1.0,  6e4,   1e6,   1e9,   1e19,  1e30, 3e38};
  constexpr int64_t kPatterns = 5;
  Random random(5);
  const Matrix x(DType::float32, {1, std::ssize(kSizes) * kPatterns, 256});
  const auto size_at = [&](int64_t i) { return kSizes.at(i / 256 / kPatterns); };
  for (int64_t i = 0; i < x.size(); ++i) {
    const double unit = std::tanh(random.normal());
    const std::array<double, kPatterns> patterns{
        unit, std::abs(unit), -1.0, i % 97 == 0 ? 1.0 : 0.0, i / 16 % 3 == 0 ? unit : unit * 1e-12};
    x.set(i, size_at(i) * patterns.at(i / 256 % kPatterns));
  }
  for (const Format& format : gguf_formats()) {
    for (const ScaleRule rule : kRules) {
      const Matrix out = round_trip(x, format, rule, context_);
      for (int64_t i = 0; i < x.size(); ++i) {
        // Rounding a subnormal scale can double it. This also fails for a NaN.
        ASSERT_LE(std::abs(out.value(i)), 2.25 * size_at(i)) << format.name << ' ' << i;
      }
    }
  }
}

TEST_P(Gguf, ScalesSaturate) {
  for (const Format& format : gguf_formats()) {
    for (const ScaleRule rule : kRules) {
      for (const double huge : {1e12, -1e12, 3e38, -3e38}) {
        const Matrix x = filled(1, [] { return 0; });
        x.set(7, huge);
        const double kept = round_trip(x, format, rule, context_).value(7);
        EXPECT_GE(huge > 0 ? kept : -kept, largest_of(DType::float16)) << format.name;
      }
    }
  }
}

TEST_P(Gguf, ANonFiniteValueAnywhereSpoilsItsBlockAndNoOther) {
  Random random(6);
  const Matrix clean = filled(32, [&] { return random.normal(); });
  const Matrix x = filled(32, [&, i = int64_t{0}]() mutable { return clean.value(i++); });
  // One in every other row, at places that include the first and the last.
  const auto place = [](int64_t row) { return row * 256 + row / 2 * 17; };
  for (int64_t row = 0; row < 32; row += 2) {
    x.set(place(row), std::array{std::nan(""), HUGE_VAL, -HUGE_VAL}.at(row % 3));
  }
  for (const Format& format : gguf_formats()) {
    for (const ScaleRule rule : kRules) {
      const Matrix expected = round_trip(clean, format, rule, context_);
      for (int64_t row = 0; row < 32; row += 2) {
        const int64_t first = place(row) / format.block_size * format.block_size;
        for (int i = 0; i < format.block_size; ++i) expected.set(first + i, std::nan(""));
      }
      EXPECT_TRUE(same(round_trip(x, format, rule, context_), expected)) << format.name;
    }
  }
}

// The rows are short and their number odd, so vectors of blocks span rows and the last is partial.
TEST_P(Gguf, EverySpacingGivesTheBytesOfTheDenseCopy) {
  Random random(8);
  for (const Format& format : gguf_formats()) {
    const Shape shape{3, 7, int64_t{format.block_size == 32 ? 7 : 3} * format.block_size};
    const DType dtype = random.pick(kFloatTypes);
    const Matrix dense(dtype, shape);
    dense.fill([&] { return random.normal(); });
    const Quantized expected(format, shape, {}, false);
    reference::quantize(ops::quantize_job(dense.view(), expected.view(), {}, false), one_thread_);
    for (const Spacing x_spacing : kSpacings) {
      const Matrix x(dtype, shape, x_spacing);
      for (int64_t i = 0; i < x.size(); ++i) x.set_bits(i, dense.bits(i));
      for (const Spacing spacing : kSpacings) {
        const Quantized q(format, shape, {}, false, spacing);
        quantize(x.view(), q.view(), {}, context_);
        ASSERT_TRUE(same(q, expected)) << format.name;
      }
    }
  }
}

TEST_P(Gguf, ArbitraryBytesGiveTheReferenceValues) {
  Random random(7);
  for (const Format& format : gguf_formats()) {
    for (const Spacing spacing : kSpacings) {
      Quantized q(format, {2, 9, int64_t{3} * format.block_size}, {}, false, spacing);
      // Infinite, NaN, zero and subnormal scales are far more common than by chance.
      q.data.fill([&] {
        return random.below(3) == 0 ? random.pick(std::array{0x00, 0x00, 0x80, 0x7C, 0xFC, 0x7B})
                                    : static_cast<double>(random.below(256));
      });
      for (const bool has_global_scale : {false, true}) {
        if (has_global_scale) {
          q.global_scale.emplace(DType::float32, Shape{2, 9, 1});
          q.global_scale->fill([&] {
            return random.pick(std::array{1.0, -0.3, 0.0, 1e-37, 1e36, HUGE_VAL, std::nan("")});
          });
        }
        for (const DType dtype : kFloatTypes) {
          const Matrix out(dtype, q.shape, random.pick(kSpacings));
          const Matrix expected(dtype, q.shape);
          dequantize(q.view(), out.view(), context_);
          reference::dequantize(ops::dequantize_job(q.view(), expected.view()), one_thread_);
          ASSERT_TRUE(same(out, expected)) << format.name;
        }
      }
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
