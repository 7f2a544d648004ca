// One row of `moe`'s Activate and Combine, with the bits of their `write`.
#pragma once

#include "backend/experts.h"
#include "cpu/simd/codecs.h"
#include "cpu/simd/vector_math.h"

namespace tightbit::cpu {

/// A row goes through buffers of this many floats, a whole number of any vectors.
inline constexpr int kExpertColumns = 256;

/// Stores `function(i)`, a vector, as the row's columns from `first + i` on.
template <class Isa, class T, class Function>
TB_INLINE void write_columns(const MutableView& out, const Position& first, int count,
                             const Function& function) {
  auto* to = element<typename T::Storage>(out, first);
  for (int i = 0; i < count; i += Isa::kLanes)
    store_up_to(to + i, narrow<Isa, T>(function(i)), (count - i) * int64_t{sizeof(*to)});
}

template <class Isa, class T>
void activate_row(const Activate& job, int64_t row) {
  using Floats = typename Isa::Floats;
  const Activation activation = job.activation;
  const int64_t columns = job.out.shape.columns;
  const float* values = element<float>(job.values, {0, row, 0});
  float gate[kExpertColumns] = {};
  float up[kExpertColumns] = {};
  for (int64_t first = 0; first < columns; first += kExpertColumns) {
    const auto count = static_cast<int>(min_of<int64_t>(kExpertColumns, columns - first));
    if (activation.gate == Activation::Gate::even_rows) {
      for (int i = 0; i < count; ++i) {
        gate[i] = values[2 * (first + i)];
        up[i] = values[2 * (first + i) + 1];
      }
    } else {
      std::memcpy(gate, values + first, count * sizeof(float));
      if (activation.gate == Activation::Gate::first_half)
        std::memcpy(up, values + columns + first, count * sizeof(float));
    }
    write_columns<Isa, T>(job.out, {0, row, first}, count, [&](int i) TB_INLINE_LAMBDA {
      return activate<VectorMath<Isa>>(activation, load<Floats>(gate + i), load<Floats>(up + i));
    });
  }
}

template <class Isa, class T>
void combine_row(const Combine& job, int64_t token) {
  const int64_t columns = job.out.shape.columns;
  for (int64_t first = 0; first < columns; first += kExpertColumns) {
    const auto count = static_cast<int>(min_of<int64_t>(kExpertColumns, columns - first));
    float sums[kExpertColumns] = {};
    job.for_each_row(token, [&](int64_t row, float weight) TB_INLINE_LAMBDA {
      const float* values = static_cast<const float*>(job.rows.data) + row * columns + first;
      for (int i = 0; i < count; ++i) sums[i] += values[i] * weight;
    });
    write_columns<Isa, T>(job.out, {0, token, first}, count, [&](int i) TB_INLINE_LAMBDA {
      return load<typename Isa::Floats>(sums + i);
    });
  }
}

}  // namespace tightbit::cpu
