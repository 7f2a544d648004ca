// The fused ops in guarded memory: the vector kernels against the reference.
#include "support.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(Fused);

/// The same values whatever the spacing. Transposed ones run on the reference.
struct Inputs {
  Inputs(DType dtype, const Shape& shape, Spacing spacing)
      : x(dtype, shape, spacing),
        other(dtype, shape, spacing),
        weight(dtype, {1, 1, shape.columns}) {
    Random random(1);
    for (const Matrix& matrix : {x, other, weight}) matrix.fill([&] { return random.normal(); });
  }

  /// The norm adds to its residual in place.
  [[nodiscard]] Producer producer(bool is_norm) const {
    if (!is_norm) return SiluMul{x.view(), other.view()};
    return RmsNorm{x.view(), weight.view(), 1e-5F, other.view(), other.view()};
  }

  Matrix x;
  Matrix other;
  Matrix weight;
};

template <class Call>
void with_workspace(std::size_t bytes, Context context, const Call& call) {
  const Memory workspace(bytes);
  context.workspace = workspace.bytes();
  call(context);
  EXPECT_TRUE(workspace.margins_are_intact());
}

Quantized quantized(const Producer& producer, const Shape& shape, const Block& block,
                    const Context& context) {
  Quantized q(format_named("int8"), shape, block, false, Spacing::padded_rows);
  with_workspace(fused_quantize_workspace_bytes(producer, q.view(), {}, context), context,
                 [&](const Context& lent) { fused_quantize(producer, q.view(), {}, lent); });
  return q;
}

void compare_with_reference(bool is_norm, DType dtype, const Shape& shape, const Block& block,
                            const Context& context) {
  const Inputs fast(dtype, shape, Spacing::padded_rows);
  const Inputs slow(dtype, shape, Spacing::transposed);
  const Quantized q = quantized(fast.producer(is_norm), shape, block, context);
  ASSERT_TRUE(same(q, quantized(slow.producer(is_norm), shape, block, context)));
  ASSERT_TRUE(same(fast.other, slow.other));

  const Inputs fresh(dtype, shape, Spacing::dense);
  const Producer producer = fresh.producer(is_norm);
  const StaticScales scales{block, q.scale.view()};
  const Matrix codes(DType::int8, shape);
  with_workspace(
      fused_quantize_static_workspace_bytes(producer, *q.format, scales, codes.view(), context),
      context, [&](const Context& lent) {
        fused_quantize_static(producer, *q.format, scales, codes.view(), lent);
      });
  ASSERT_TRUE(same(codes, q.data));
}

TEST_P(Fused, GivesTheReferenceBytesWithinItsMemory) {
  Random random(2);
  for (const Shape& shape : {Shape{1, 2, 1}, {1, 0, 9}, {2, 5, 131}, {2, 50, 1001}}) {
    for (const Block& block : {Block::row(), Block{1, 128}, Block::tensor(), Block{3, 20}}) {
      for (const bool is_norm : {false, true}) {
        compare_with_reference(is_norm, random.pick(kFloatTypes), shape, block, context_);
      }
    }
  }
}

TEST(FusedErrors, AreThrownBeforeAnythingIsWritten) {
  const Shape shape{1, 2, 32};
  const Inputs in(DType::bfloat16, shape, Spacing::dense);
  const Quantized out(format_named("int8"), shape, Block::row(), false);
  const Quantized four_bits(format_named("mxfp4"), shape, Block::row(), false);
  const View x = in.x.view();
  const View weight = in.weight.view();
  for (const Producer& bad :
       std::initializer_list<Producer>{RmsNorm{x, x}, RmsNorm{x, weight, -1.0F},
                                       RmsNorm{x, weight, 0.0F, x}, SiluMul{x, weight}}) {
    EXPECT_THROW(fused_quantize_workspace_bytes(bad, out.view()), ArgumentError);
  }
  EXPECT_THROW(fused_quantize_workspace_bytes(in.producer(true), four_bits.view()), ArgumentError);
  EXPECT_THROW(fused_quantize(in.producer(true), out.view()), ArgumentError) << "no workspace";
  EXPECT_TRUE(same(in.other, Inputs(DType::bfloat16, shape, Spacing::dense).other));
}

}  // namespace
}  // namespace tightbit::testing
