#include <algorithm>

#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Pack);

constexpr std::array kShapes{Shape{1, 0, 8},    Shape{1, 8, 0},    Shape{1, 1, 1},
                             Shape{1, 5, 67},   Shape{1, 16, 64},  Shape{1, 17, 61},
                             Shape{1, 41, 130}, Shape{1, 200, 577}};

TEST_P(Pack, UnpackGivesBackEveryByte) {
  Random random(1);
  for (const Format& format : formats()) {
    for (const Shape& any : kShapes) {
      const Shape shape = fitted(format, any);
      const Block block =
          random.pick(std::array{Block::tensor(), Block::row(), Block{16, 32}, Block{1, 32}});
      const bool zero_points = random.below(2) == 0;
      Quantized w(format, shape, block, zero_points, random.pick(kSpacings));
      Quantized back(format, shape, block, zero_points, random.pick(kSpacings));
      for (Quantized* q : {&w, &back}) q->global_scale.emplace(DType::float32, Shape{1, 1, 1});
      w.randomize(random);
      const Packed packed(w.view(), context_);
      unpack(packed.view, back.view(), context_);
      EXPECT_TRUE(packed.memory.margins_are_intact());
      ASSERT_TRUE(same(back, w)) << format.name << ' ' << shape.rows << 'x' << shape.columns;
    }
  }
}

// A transposed weight is packed by the reference, so this also compares the two, padding included.
TEST_P(Pack, BytesDependOnNeitherStridesNorInstructionSet) {
  for (const Shape& shape : kShapes) {
    const auto pack_with = [&](Spacing spacing) {
      Random random(2);
      const Quantized w(format_named("int8"), shape, Block::row(), false, spacing);
      w.randomize(random);
      return Packed(w.view(), context_);
    };
    const Packed expected = pack_with(Spacing::transposed);
    for (const Spacing spacing : {Spacing::dense, Spacing::padded_rows}) {
      const Packed packed = pack_with(spacing);
      EXPECT_TRUE(std::ranges::equal(packed.memory.bytes(), expected.memory.bytes()))
          << shape.rows << 'x' << shape.columns;
    }
  }
}

TEST_P(Pack, GgufTakesAnyBytesAtAnyStridesAndAddsNone) {
  for (const Format& format : gguf_formats()) {
    const auto arbitrary = [&](Spacing spacing) {
      Random random(3);
      const Quantized w(format, {1, 32, 512}, {}, false, spacing);
      w.data.fill([&] { return static_cast<double>(random.below(256)); });
      return w;
    };
    const Packed expected(arbitrary(Spacing::transposed).view(), context_);
    for (const Spacing spacing : kSpacings) {
      const Quantized w = arbitrary(spacing);
      const Packed packed(w.view(), context_);
      EXPECT_EQ(std::ssize(packed.memory.bytes()), w.data.size()) << format.name;
      EXPECT_TRUE(std::ranges::equal(packed.memory.bytes(), expected.memory.bytes()))
          << format.name;
      const Quantized back(format, w.shape, {}, false, spacing);
      unpack(packed.view, back.view(), context_);
      EXPECT_TRUE(same(back, w)) << format.name;
    }
  }
}

TEST(PackedSize, IsWithinATenthOfTheWeightAtModelSizes) {
  for (const Format& format : formats()) {
    for (const Shape& shape : {Shape{1, 192, 576}, {1, 576, 1536}, {1, 1000, 250}}) {
      const Quantized w(format, fitted(format, shape), format.default_block, false);
      const int64_t standard = w.data.size() + w.scale.size() * size_of(format.scale_dtype);
      EXPECT_LE(packed_bytes(packed_layout(w.view())), standard * 11 / 10);
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
