// Guarded memory, matrices, threads and the fixture that runs a test on each instruction set.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <memory>
#include <random>
#include <ranges>
#include <span>
#include <string>

#include "oracle.h"
#include "tightbit/detail/extras.h"
#include "tightbit/tightbit.h"

namespace tightbit::testing {

using std::int64_t;
using std::uint32_t;

inline constexpr std::array kFloatTypes{DType::float32, DType::float16, DType::bfloat16};

/// Poisoned bytes that end where an unmapped page begins, so that an access past them faults.
class Memory {
 public:
  /// Makes a NaN of every float type, and -1 of the integers.
  static constexpr std::byte kPoison{0xFF};

  explicit Memory(std::size_t bytes, std::size_t alignment = 1);

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  /// Whether the rest of the mapping still holds poison.
  [[nodiscard]] bool margins_are_intact() const;

 private:
  std::shared_ptr<std::byte> mapping_;
  std::span<std::byte> usable_;
  std::span<std::byte> bytes_;
};

enum class Spacing : std::uint8_t {
  dense,
  padded_rows,  ///< Three elements lie between rows, so rows start at odd addresses.
  transposed,
};
inline constexpr std::array kSpacings{Spacing::dense, Spacing::padded_rows, Spacing::transposed};

/// A stack of matrices in guarded memory. Elements are numbered in row-major order, whatever the
/// spacing. Copies share their memory.
class Matrix {
 public:
  Matrix(DType dtype, const Shape& shape, Spacing spacing = Spacing::dense);

  [[nodiscard]] const MutableView& view() const { return view_; }
  [[nodiscard]] int64_t size() const { return view_.shape.count(); }

  [[nodiscard]] uint32_t bits(int64_t index) const;
  void set_bits(int64_t index, uint32_t bits) const;
  [[nodiscard]] double value(int64_t index) const { return value_of(view_.dtype, bits(index)); }
  void set(int64_t index, double value) const { set_bits(index, nearest(view_.dtype, value)); }
  void fill(const std::function<double()>& next) const;

  /// Whether nothing was written around or between the elements.
  [[nodiscard]] bool gaps_are_intact() const;

 private:
  [[nodiscard]] std::byte* address(int64_t index) const;

  MutableView view_;
  Memory memory_;
};

/// Compares the bits of each element, any NaN being equal to any other, and checks the gaps.
::testing::AssertionResult same(const Matrix& actual, const Matrix& expected);

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  double normal() { return normal_(engine_); }
  int64_t below(int64_t end) { return static_cast<int64_t>(engine_() % end); }

  template <class List>
  auto pick(const List& list) {
    return std::data(list)[below(std::ssize(list))];
  }

 private:
  std::mt19937 engine_;
  std::normal_distribution<double> normal_;
};

/// The formats whose scales are apart from their codes, and the others.
inline auto element_formats() {
  return formats() | std::views::filter(std::not_fn(&Format::has_inline_scales));
}
inline auto gguf_formats() { return formats() | std::views::filter(&Format::has_inline_scales); }

/// The shape with its rows lengthened to a whole number of the format's units.
Shape fitted(const Format& format, Shape shape);

/// The parts of a quantized matrix, poisoned. A format that fixes its block ignores `block`.
/// In GGUF's formats `scale` is empty, and single codes and scales cannot be read or set.
struct Quantized {
  Quantized(const Format& format, const Shape& shape, const Block& block, bool has_zero_points,
            Spacing spacing = Spacing::dense, bool has_other_scale_dtype = false);

  /// Finite codes, scales of both signs, and zero points among the codes.
  void randomize(Random& random) const;
  [[nodiscard]] MutableQuantizedView view() const;
  /// The index of the block that holds an element.
  [[nodiscard]] int64_t block_of(int64_t index) const;

  /// By an element's index.
  [[nodiscard]] uint32_t code(int64_t index) const;
  void set_code(int64_t index, uint32_t code) const;
  [[nodiscard]] double code_value(int64_t index) const { return value_of(*format, code(index)); }

  /// By a block's index. Zero points count from the code whose value is zero.
  [[nodiscard]] double scale_of(int64_t block) const;
  void set_scale(int64_t block, double value) const;
  [[nodiscard]] double zero_point_of(int64_t block) const;

  Shape shape;
  const Format* format;
  Block block;
  Matrix data;
  Matrix scale;
  std::optional<Matrix> zero_point;
  std::optional<Matrix> global_scale;
};

::testing::AssertionResult same(const Quantized& actual, const Quantized& expected);

/// A weight packed into guarded memory.
struct Packed {
  explicit Packed(const QuantizedView& w, const Context& context = {});

  Memory memory;
  PackedView view;
};

/// Gives each task a thread of its own.
class Threads final : public Executor {
 public:
  explicit Threads(int count) : count_(count) {}

  [[nodiscard]] int threads() const override { return count_; }
  void run(int count, Task task, const void* state) const override;

 private:
  int count_;
};

std::vector<std::string> cpu_targets();

/// Caps the CPU at the instruction set that is its parameter, or skips if the processor lacks it.
class OnEachTarget : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  const Threads one_thread_{1};
  const Threads three_threads_{3};
  const Context context_{.executor = &three_threads_};
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define TB_TEST_ON_EACH_TARGET(Suite)                                   \
  class Suite : public OnEachTarget {};                                 \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(cpu_targets()), \
                           [](const auto& test) { return test.param; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tightbit::testing
