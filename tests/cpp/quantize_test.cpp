// Scales and blocks: the vector kernels against the reference, and the rules against the oracle.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/jobs.h"
#include "reference/kernels.h"
#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Blocks);

constexpr std::array kBlocks{
    Block::tensor(), Block::row(), Block{1, 128}, Block{128, 128},
    Block{3, 20},    Block{1, 4},  Block{4, 1},   Block{Block::kWhole, 33}};

/// Rows of very different sizes, some of one sign or all zero, and a few extreme values.
Matrix awkward_floats(DType dtype, const Shape& shape, Spacing spacing, Random& random) {
  const Matrix x(dtype, shape, spacing);
  for (int64_t row = 0; row < x.size(); row += shape.columns) {
    const double size = random.pick(std::array{1.0, 1.0, 300.0, 1e-6, 1e-39, 0.0});
    const double mean = random.pick(std::array{0.0, 0.0, 9.0, -9.0});
    for (int64_t i = 0; i < shape.columns; ++i) x.set(row + i, (random.normal() + mean) * size);
  }
  const double top = largest_of(dtype);
  for (int64_t count = random.below(4); count > 0 && x.size() > 0; --count) {
    x.set_bits(
        random.below(x.size()),
        random.pick(std::array{nearest(dtype, top), nearest(dtype, -top), nearest(dtype, HUGE_VAL),
                               nearest(dtype, -HUGE_VAL), nearest(dtype, std::nan("")), ~0U}));
  }
  return x;
}

Spacing mostly_contiguous(Random& random) {
  return random.below(8) == 0 ? Spacing::transposed : kSpacings[random.below(2)];
}

void compare_with_reference(const Format& format, const Shape& shape, const Block& block,
                            const Context& context, Random& random) {
  const Threads serial(1);
  const DType dtype = random.pick(kFloatTypes);
  const bool zero_points = random.below(2) == 0;
  const ScaleRule rule = random.below(3) == 0 ? ScaleRule::ceil : ScaleRule::absmax;
  SCOPED_TRACE(::testing::Message()
               << format.name << " of " << name_of(dtype) << ' ' << shape.rows << 'x'
               << shape.columns << " in " << block.rows << 'x' << block.columns);
  const Matrix x = awkward_floats(dtype, shape, mostly_contiguous(random), random);

  Quantized q(format, shape, block, zero_points, mostly_contiguous(random));
  const Quantized expected(format, shape, block, zero_points);
  quantize(x.view(), q.view(), {rule}, context);
  reference::quantize(ops::quantize_job(x.view(), expected.view(), {.rule = rule}), serial);
  ASSERT_TRUE(same(q, expected));

  const Matrix codes(format.data_dtype, shape, mostly_contiguous(random));
  const QuantizedView scales = q.view();
  quantize_static(x.view(), format, {block, scales.scale, scales.zero_point}, codes.view(),
                  context);
  ASSERT_TRUE(same(codes, expected.data));

  if (random.below(2) == 0) {
    q.global_scale.emplace(DType::float32, Shape{shape.batch, shape.rows, 1});
    q.global_scale->fill([&] { return random.normal(); });
  }
  const QuantizedView from = q.view();
  const Matrix out(random.pick(kFloatTypes), shape, mostly_contiguous(random));
  const Matrix values(out.view().dtype, shape);
  dequantize(from, out.view(), context);
  reference::dequantize({format.id,
                         from.data,
                         values.view(),
                         {from.scale, block},
                         {from.zero_point, block},
                         {from.global_scale, Block::row()}},
                        serial);
  ASSERT_TRUE(same(out, values));
}

TEST_P(Blocks, SmallShapesGiveTheReferenceBytes) {
  Random random(1);
  for (const Format& format : formats()) {
    for (const Block& block : kBlocks) {
      for (const Shape& shape : {Shape{1, 1, 1},
                                 {1, 0, 9},
                                 {1, 3, 0},
                                 {1, 5, 15},
                                 {2, 4, 33},
                                 {1, 7, 257},
                                 {1, 129, 20},
                                 {3, 2, 128}}) {
        compare_with_reference(format, shape, block, context_, random);
      }
    }
  }
}

// These need several threads, several stretches to a row, or several bands to a row of blocks.
TEST_P(Blocks, LargeShapesGiveTheReferenceBytes) {
  Random random(2);
  for (const Block& block : kBlocks) {
    for (const Shape& shape : {Shape{1, 130, 1100}, {2, 3, 16390}}) {
      compare_with_reference(formats()[random.below(std::ssize(formats()))], shape, block, context_,
                             random);
    }
  }
}

TEST_P(Blocks, ScalesFollowTheRules) {
  Random random(3);
  const Matrix x(DType::bfloat16, {1, 6, 300});
  x.fill([&] { return random.normal() + 1; });
  for (int64_t i = 0; i < 128; ++i) x.set(i, 0);
  for (const Format& format : formats()) {
    for (const bool asymmetric : {false, true}) {
      const Quantized q(format, x.view().shape, {1, 128}, asymmetric);
      const Quantized ceiled(format, x.view().shape, {1, 128}, asymmetric);
      quantize(x.view(), q.view(), {}, context_);
      quantize(x.view(), ceiled.view(), {ScaleRule::ceil}, context_);
      std::vector<std::array<float, 2>> ranges(q.scale.size());
      for (int64_t i = 0; i < x.size(); ++i) {
        auto& [lowest, highest] = ranges[q.block_of(i)];
        lowest = std::min(lowest, static_cast<float>(x.value(i)));
        highest = std::max(highest, static_cast<float>(x.value(i)));
      }
      for (int64_t block = 0; block < q.scale.size(); ++block) {
        const auto [lowest, highest] = ranges[block];
        const auto top = static_cast<float>(largest_of(format.data_dtype));
        const float scale = std::max(
            q.zero_point ? (highest - lowest) / 255 : std::max(highest, -lowest) / top, 0x1p-126F);
        EXPECT_EQ(q.scale.value(block), scale);
        EXPECT_EQ(ceiled.scale.value(block), std::exp2(std::ceil(std::log2(double{scale}))));
        if (q.zero_point) {
          EXPECT_EQ(q.zero_point->value(block), -128 - std::nearbyint(lowest / scale));
        }
      }
    }
  }
}

TEST_P(Blocks, ANonFiniteValueSpoilsOnlyItsOwnBlock) {
  for (const Format& format : formats()) {
    for (const double spoiler : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
      const Matrix x(DType::float16, {1, 4, 100});
      x.fill([] { return 1; });
      x.set(299, spoiler);
      const Quantized q(format, x.view().shape, {2, 64}, false);
      const Matrix out(DType::float32, x.view().shape);
      quantize(x.view(), q.view(), {}, context_);
      dequantize(q.view(), out.view(), context_);
      for (int64_t i = 0; i < x.size(); ++i) {
        ASSERT_EQ(std::isnan(out.value(i)), q.block_of(i) == q.block_of(299))
            << format.name << ' ' << i;
      }
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
