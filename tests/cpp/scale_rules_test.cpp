// The rules that choose scales, written out again on the oracle's numbers.
#include <algorithm>
#include <cmath>
#include <vector>

#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(ScaleRules);

struct Choice {
  float scale;
  double zero_point = 0;
};

/// The choices for one block of `q`.
class Rules {
 public:
  Rules(const Quantized& q, const std::vector<float>& values)
      : q_(q),
        format_(*q.format),
        values_(values),
        lowest_(std::min(std::ranges::min(values), 0.0F)),
        highest_(std::max(std::ranges::max(values), 0.0F)),
        amax_(std::max(highest_, -lowest_)),
        global_(q.global_scale ? static_cast<float>(q.global_scale->value(0)) : 1.0F) {}

  [[nodiscard]] Choice choose(ScaleRule rule) const {
    if (rule != ScaleRule::mse || amax_ == 0) return standard(1.0F, rule == ScaleRule::ceil);
    return std::ranges::min(candidates(), {}, [&](const Choice& choice) { return error(choice); });
  }

  [[nodiscard]] uint32_t code(float value, const Choice& choice) const {
    const float quotient = value / (choice.scale * global_);
    return nearest(format_,
                   is_integer(format_) ? std::nearbyint(quotient) + choice.zero_point : quotient);
  }

 private:
  [[nodiscard]] float scale_of(uint32_t bits) const {
    return static_cast<float>(value_of_scale(format_, q_.scale.view().dtype, bits));
  }
  [[nodiscard]] uint32_t bits_of(double scale) const {
    return nearest_scale(format_, q_.scale.view().dtype, scale);
  }

  /// For the block's range, narrowed by `factor`.
  [[nodiscard]] Choice standard(float factor, bool ceils) const {
    const auto largest = static_cast<float>(largest_of(format_));
    if (is_microscaled(format_) && !ceils) {
      return {scale_of(bits_of(std::ldexp(double{amax_}, -std::ilogb(largest))))};
    }
    const float steps = 2 * largest + 1;
    double step = q_.zero_point
                      ? (highest_ * factor - lowest_ * factor) / steps
                      : amax_ * factor / (format_.name == "int4" ? 7.5F : largest) / global_;
    step = std::max(step, 0x1p-126);
    if (ceils) step = std::exp2(std::ceil(std::log2(step)));
    const float scale = scale_of(std::max(bits_of(step), 1U));
    if (!q_.zero_point) return {scale};
    return {scale, -largest - 1 - std::nearbyint(std::max(lowest_ * factor / scale, -steps))};
  }

  [[nodiscard]] std::vector<Choice> candidates() const {
    std::vector<Choice> all{standard(1.0F, false)};
    const auto add_neighbours = [&](std::initializer_list<int> steps, int least, int most) {
      const auto first = static_cast<int>(bits_of(all[0].scale));
      for (const int step : steps) all.push_back({scale_of(std::clamp(first + step, least, most))});
    };
    if (is_microscaled(format_)) {
      add_neighbours({1, -1}, 0, 254);
    } else if (format_.name == "nvfp4") {
      add_neighbours({1, 2, 3, 4, 5, 6, 7, -1, -2, -3}, 1, 126);
    } else {
      for (int i = 31; i > 16; --i) all.push_back(standard(static_cast<float>(i) / 32, false));
    }
    return all;
  }

  /// In squares of 2^-12 of the largest magnitude.
  [[nodiscard]] double error(const Choice& choice) const {
    double total = 0;
    for (const float value : values_) {
      const auto number =
          static_cast<float>(value_of(format_, code(value, choice)) - choice.zero_point);
      const float units = (number * (choice.scale * global_) - value) * (4096 / amax_);
      total += std::pow(std::nearbyint(std::min(std::abs(units), 4096.0F)), 2);
    }
    return total;
  }

  const Quantized& q_;
  const Format& format_;
  const std::vector<float>& values_;
  float lowest_;
  float highest_;
  float amax_;
  float global_;
};

/// Rows that are zero, ordinary, so small that narrow scales are subnormal, and full of ties.
Matrix varied_rows(Random& random) {
  constexpr std::array kSizes{0.0, 1.0, 1.0, 1e-4, 1e-7, 3.0, 1.0};
  constexpr int64_t kColumns = 320;
  const Matrix x(DType::bfloat16, {1, std::ssize(kSizes) + 1, kColumns});
  for (int64_t i = 0; i < x.size(); ++i) {
    const std::size_t row = i / kColumns;
    x.set(i, row < kSizes.size()
                 ? (random.normal() + 0.5) * kSizes.at(row)
                 : static_cast<double>(i % 16 == 0 ? 24 : random.below(49) - 24) / 4);
  }
  x.set(2 * kColumns + 70, -42);
  return x;
}

void check_rule(const Matrix& x, const Quantized& q, ScaleRule rule) {
  std::vector<std::vector<float>> blocks(q.scale.size());
  for (int64_t i = 0; i < x.size(); ++i) {
    blocks[q.block_of(i)].push_back(static_cast<float>(x.value(i)));
  }
  if (q.global_scale) {
    ASSERT_EQ(q.global_scale->value(0), 42.0F / 2688);
  }
  for (int64_t block = 0; block < q.scale.size(); ++block) {
    const Rules rules(q, blocks[block]);
    const Choice choice = rules.choose(rule);
    ASSERT_EQ(q.scale_of(block), choice.scale) << "block " << block;
    ASSERT_EQ(q.zero_point_of(block), choice.zero_point) << "block " << block;
    for (int64_t i = 0; i < x.size(); ++i) {
      if (q.block_of(i) != block) continue;
      ASSERT_EQ(q.code(i), rules.code(static_cast<float>(x.value(i)), choice)) << "element " << i;
    }
  }
}

TEST_P(ScaleRules, GiveTheOraclesScalesAndCodes) {
  Random random(1);
  const Matrix x = varied_rows(random);
  for (const Format& format : element_formats()) {
    for (const ScaleRule rule : {ScaleRule::absmax, ScaleRule::ceil, ScaleRule::mse}) {
      for (const bool asymmetric : {false, true}) {
        for (const bool other_scales : {false, true}) {
          if ((asymmetric && !format.zero_point_dtype) ||
              (other_scales && !format.other_scale_dtype))
            continue;
          SCOPED_TRACE(::testing::Message()
                       << format.name << " by rule " << static_cast<int>(rule));
          const Quantized q(format, x.view().shape, {1, 128}, asymmetric, Spacing::dense,
                            other_scales);
          quantize(x.view(), q.view(), {rule}, context_);
          check_rule(x, q, rule);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
