// Scales and blocks: the vector kernels against the reference.
#include <algorithm>
#include <cmath>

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

void compare_with_reference(const Format& format, const Shape& any_shape, const Block& block,
                            const Context& context, Random& random) {
  const Shape shape = fitted(format, any_shape);
  const Threads serial(1);
  const DType dtype = random.pick(kFloatTypes);
  const bool zero_points = random.below(2) == 0;
  constexpr std::array kRules{ScaleRule::absmax, ScaleRule::mse, ScaleRule::ceil};
  const ScaleRule rule = kRules.at(random.below(format.has_inline_scales ? 2 : 3));
  const bool other_scales = random.below(2) == 0;
  const bool keeps = format.has_global_scale && random.below(3) == 0;
  SCOPED_TRACE(::testing::Message()
               << format.name << " of " << name_of(dtype) << ' ' << shape.rows << 'x'
               << shape.columns << " in " << block.rows << 'x' << block.columns);
  const Matrix x = awkward_floats(dtype, shape, mostly_contiguous(random), random);

  Quantized q(format, shape, block, zero_points, mostly_contiguous(random), other_scales);
  Quantized expected(format, shape, block, zero_points, Spacing::dense, other_scales);
  if (keeps) {
    expected.global_scale = q.global_scale.emplace(DType::float32, Shape{1, shape.rows, 1});
    q.global_scale->fill(
        [&] { return random.pick(std::array{0.01, 0.01, 1e-9, -0.1, 0.0, HUGE_VAL}); });
  }
  quantize(x.view(), q.view(), {rule, keeps}, context);
  reference::quantize(ops::quantize_job(x.view(), expected.view(), {.rule = rule}, keeps), serial);
  ASSERT_TRUE(same(q, expected));

  if (!format.has_inline_scales) {
    const Matrix codes(format.data_dtype, data_shape(format, shape), mostly_contiguous(random));
    const QuantizedView scales = q.view();
    quantize_static(x.view(), format,
                    {q.block, scales.scale, scales.zero_point, scales.global_scale}, codes.view(),
                    context);
    ASSERT_TRUE(same(codes, expected.data));
  }

  if (random.below(2) == 0) {
    q.global_scale.emplace(DType::float32, Shape{shape.batch, shape.rows, 1});
    q.global_scale->fill([&] { return random.normal(); });
  }
  const QuantizedView from = q.view();
  const Matrix out(random.pick(kFloatTypes), shape, mostly_contiguous(random));
  const Matrix values(out.view().dtype, shape);
  dequantize(from, out.view(), context);
  reference::dequantize(ops::dequantize_job(from, values.view()), serial);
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
  for (const Shape& shape : {Shape{1, 130, 1100}, {2, 3, 16390}}) {
    for (const Block& block : kBlocks) {
      compare_with_reference(formats()[random.below(std::ssize(formats()))], shape, block, context_,
                             random);
    }
    for (const Format& format : formats()) {
      compare_with_reference(format, shape, format.default_block, context_, random);
    }
  }
}

// An output of 16 MiB is written past the caches, in those of its rows that are aligned.
TEST_P(Blocks, ALargeOutputEqualsItsHalves) {
  constexpr int64_t kHalfRows = 1025;
  Random random(4);
  for (const auto& [name, columns] :
       {std::pair{"int8", 4104}, {"fp8_e4m3", 4096}, {"nvfp4", 4096}}) {
    const Format& format = format_named(name);
    const Block block = format.has_fixed_block ? format.default_block : Block{1, 128};
    const Quantized half(format, {1, kHalfRows, columns}, block, false);
    for (int64_t i = 0; i < half.data.size(); ++i) half.data.set_bits(i, i % 127 | (i & 0x80));
    for (int64_t i = 0; i < half.scale.size(); ++i) half.set_scale(i, 1 + random.below(100));
    if (half.global_scale) half.global_scale->set(0, 0.7);
    const Matrix expected(DType::bfloat16, half.shape);
    dequantize(half.view(), expected.view(), context_);

    QuantizedView twice = half.view();
    for (View* part : {&twice.data, &twice.scale}) {
      part->shape.batch = 2;
      part->strides.batch = 0;
    }
    const Matrix out(DType::bfloat16, {2, kHalfRows, columns});
    dequantize(twice, out.view(), context_);
    const auto* halves = static_cast<const uint16_t*>(out.view().data);
    const auto* values = static_cast<const uint16_t*>(expected.view().data);
    for (const uint16_t* first : {halves, halves + expected.size()})
      EXPECT_TRUE(std::equal(values, values + expected.size(), first)) << name;
  }
}

TEST_P(Blocks, SwizzledScalesAreThePlainOnesMoved) {
  Random random(3);
  for (const Format& format : element_formats()) {
    if (!format.has_fixed_block) continue;
    const Matrix x = awkward_floats(DType::bfloat16, {1, 131, 160}, Spacing::dense, random);
    const Quantized plain(format, x.view().shape, {}, false);
    const Quantized moved(format, x.view().shape, {}, false);
    const Shape blocks = plain.scale.view().shape;
    const Matrix swizzled(DType::uint8, {1, 1, detail::swizzled_bytes(blocks)});
    MutableQuantizedView out = moved.view();
    out.scale.data = swizzled.view().data;
    quantize(x.view(), plain.view(), {}, context_);
    detail::quantize(x.view(), out, {}, {.swizzled_scales = true}, context_);

    const Matrix expected(DType::uint8, swizzled.view().shape);
    expected.fill([] { return 0; });
    for (int64_t i = 0; i < blocks.count(); ++i) {
      const int64_t row = i / blocks.columns;
      const int64_t column = i % blocks.columns;
      const int64_t tile = row / 128 * ((blocks.columns + 3) / 4) + column / 4;
      expected.set_bits(tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4,
                        plain.scale.bits(i));
    }
    EXPECT_TRUE(same(swizzled, expected)) << format.name;
    EXPECT_TRUE(same(moved.data, plain.data)) << format.name;
  }
}

TEST_P(Blocks, ANonFiniteValueSpoilsOnlyItsOwnBlock) {
  for (const Format& format : formats()) {
    for (const double spoiler : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
      const Matrix x(DType::float16, fitted(format, {1, 4, 96}));
      x.fill([] { return 1; });
      x.set(287, spoiler);
      const Quantized q(format, x.view().shape, {2, 64}, false);
      const Matrix out(DType::float32, x.view().shape);
      quantize(x.view(), q.view(), {}, context_);
      dequantize(q.view(), out.view(), context_);
      for (int64_t i = 0; i < x.size(); ++i) {
        ASSERT_EQ(std::isnan(out.value(i)), q.block_of(i) == q.block_of(287))
            << format.name << ' ' << i;
      }
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
