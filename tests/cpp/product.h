// One call of `linear`, and its check against float64.
#pragma once

#include <variant>

#include "support.h"

namespace tightbit::testing {

struct Product {
  [[nodiscard]] LinearArguments arguments(const Matrix& out) const;
  [[nodiscard]] Matrix new_output() const;

  std::variant<Matrix, Quantized> x;
  Quantized w;
  std::optional<Matrix> bias;
  DType out_dtype = DType::float32;
  Spacing out_spacing = Spacing::dense;
};

/// Runs in a poisoned workspace of just the size asked for.
void run_linear(const LinearArguments& arguments, const Executor& executor,
                const detail::LinearExtras& extras = {});

/// INT8 by INT8 without block scales must be exact. Any other output must be within the rounding
/// error of an fp32 sum, and then of its own type.
::testing::AssertionResult is_right(const Product& product, const Matrix& out);

/// Runs every kernel that takes the product, and checks each. For one kernel, neither packing nor
/// the number of threads may change a bit.
void check_every_kernel(const Product& product);

}  // namespace tightbit::testing
