// The caller's floating-point modes change no byte, and stay as they were.
#include <bit>
#include <cfenv>

#include "product.h"

namespace tightbit::testing {
namespace {

TB_TEST_ON_EACH_TARGET(FloatMode);

/// Flushes subnormals and rounds upward, while it lives. New threads inherit that.
class OtherModes {
 public:
  OtherModes() {
    std::fegetenv(&saved_);
    std::fenv_t flushing = saved_;
#ifdef __x86_64__
    flushing.__mxcsr |= 1U << 15 | 1U << 6;
#else
    // Also default NaNs, and the alternative fp16 that has no infinity.
    flushing.__fpcr |= 7U << 24;
#endif
    std::fesetenv(&flushing);
    std::fesetround(FE_UPWARD);
  }
  ~OtherModes() { std::fesetenv(&saved_); }
  OtherModes(const OtherModes&) = delete;
  OtherModes& operator=(const OtherModes&) = delete;

  static bool are_set() {
    const volatile float tiny = 0x1p-126F;
    const volatile float half_of_tiny = tiny * 0.5F;
    const volatile float above_one = 1.0F + tiny;
    return std::bit_cast<uint32_t>(float{half_of_tiny}) == 0 && above_one > 1.0F;
  }

 private:
  std::fenv_t saved_{};
};

/// Codes, their values, and their product with floats.
struct Results {
  Results(const Format& format, const Matrix& x)
      : product{Matrix(DType::float32, {1, 2, x.view().shape.columns}),
                Quantized(format, x.view().shape, Block::row(), false)},
        values(DType::float32, x.view().shape),
        out(product.new_output()) {
    std::get<Matrix>(product.x).fill([] { return 0.3; });
  }

  void compute(const Matrix& x, const Executor& executor) const {
    quantize(x.view(), product.w.view(), {}, {.executor = &executor});
    dequantize(product.w.view(), values.view(), {.executor = &executor});
    run_linear(product.arguments(out), executor);
  }

  Product product;
  Matrix values;
  Matrix out;
};

TEST_P(FloatMode, ChangesNoByte) {
  const Matrix x(DType::float32, {1, 256, 256});
  Random random(1);
  constexpr std::array kRowFactors{0.0, 0x1p-140, 0x1p-124, 1.0};
  for (int64_t i = 0; i < x.size(); ++i) x.set(i, random.normal() * kRowFactors.at(i / 256 % 4));

  for (const char* name : {"fp8_e4m3", "int4", "nvfp4", "mxfp8", "q8_0"}) {
    for (const Threads* threads : {&one_thread_, &three_threads_}) {
      const Results expected(format_named(name), x);
      const Results actual(format_named(name), x);
      expected.compute(x, *threads);
      ASSERT_FALSE(OtherModes::are_set());
      {
        const OtherModes modes;
        actual.compute(x, *threads);
        EXPECT_TRUE(OtherModes::are_set());
      }
      EXPECT_TRUE(same(actual.product.w, expected.product.w)) << name;
      EXPECT_TRUE(same(actual.values, expected.values)) << name;
      EXPECT_TRUE(same(actual.out, expected.out)) << name;
    }
  }
}

}  // namespace
}  // namespace tightbit::testing
