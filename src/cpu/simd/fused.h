// The fused ops' values for one row, with the bits of the reference.
#pragma once

#include "cpu/fused/kernels.h"
#include "cpu/simd/codecs.h"
#include "cpu/simd/experts.h"
#include "cpu/simd/vector_math.h"

namespace tightbit::cpu {

/// The sum of a row's squares, in the order that numeric/fused.h gives.
template <class Isa>
float sum_squares(const float* row, int64_t columns, float shrink) {
  using Floats = typename Isa::Floats;
  using namespace squares;
  float total = 0.0F;
  for (int64_t first = 0; first < columns; first += kSegment) {
    // Each level of the tree follows the one below it. A zero evens out an odd one.
    float tree[2 * kSegment / kLeafValues + kLeaves];
    int count = 0;
    const auto add_block = [&](const float* block) TB_INLINE_LAMBDA {
      for (int leaf = 0; leaf < kLeaves; leaf += Isa::kLanes, count += Isa::kLanes) {
        Floats sum{};
        for (int i = leaf; i < kBlock; i += kLeaves) {
          const Floats values = load<Floats>(block + i) * shrink;
          sum = VectorMath<Isa>::fma(values, values, sum);
        }
        store(tree + count, sum);
      }
    };
    const int64_t end = min_of(first + kSegment, columns);
    int64_t column = first;
    for (; column + kBlock <= end; column += kBlock) add_block(row + column);
    if (column < end) {
      float padded[kBlock] = {};
      std::memcpy(padded, row + column, (end - column) * sizeof(float));
      add_block(padded);
    }

    float* level = tree;
    for (; count > 1; count /= 2) {
      if (count % 2 != 0) level[count++] = 0.0F;
      float* next = level + count;
      for (int64_t i = 0; i < count / 2; ++i) next[i] = level[2 * i] + level[2 * i + 1];
      level = next;
    }
    total += level[0];
  }
  return total;
}

/// One row of a job whose inputs are of type T.
template <class Isa, class T>
class ProducedRow {
 public:
  static void write(const FusedOp& job, const Position& row, float* values) {
    const ProducedRow self(job, row, values);
    if (job.kind == FusedOp::Kind::silu_mul) return self.multiply_gates();
    self.add_inputs();
    self.normalize();
  }

 private:
  using Floats = typename Isa::Floats;
  using Storage = typename T::Storage;

  /// Far enough for memory to be busy with the next row while this one is encoded.
  static constexpr int kLookahead = 8192;

  /// A vector's worth of columns, or the fewer that end the row.
  struct Piece {
    int64_t first;
    int64_t count;

    template <class From>
    TB_INLINE Floats read(const typename From::Storage* row) const {
      if (count == Isa::kLanes) return load_floats<Isa, From>(row + first);
      typename From::Storage padded[Isa::kLanes] = {};
      std::memcpy(padded, row + first, count * sizeof(*row));
      return load_floats<Isa, From>(padded);
    }
    TB_INLINE Floats stream(const Storage* row) const {
      prefetch(row + first, kLookahead);
      return read<T>(row);
    }
    template <class To, class V>
    TB_INLINE void write(To* row, V vector) const {
      store_up_to(row + first, vector, count * sizeof(To));
    }
  };

  TB_INLINE ProducedRow(const FusedOp& job, const Position& row, float* values)
      : job_(job), row_(row), values_(values), columns_(job.x.shape.columns) {}

  template <class Body>
  TB_INLINE void for_each_piece(const Body& body) const {
    int64_t first = 0;
    for (; first + Isa::kLanes <= columns_; first += Isa::kLanes) body(Piece{first, Isa::kLanes});
    if (first < columns_) body(Piece{first, columns_ - first});
  }

  TB_INLINE static Floats rounded(Floats values) {
    Storage stored[Isa::kLanes];
    store(stored, narrow<Isa, T>(values));
    return load_floats<Isa, T>(stored);
  }

  TB_INLINE static Floats product(Floats values, Floats factors, bool rounds) {
    return rounds ? rounded(rounded(values) * factors) : values * factors;
  }

  TB_INLINE void multiply_gates() const {
    const auto* gate = element<Storage>(job_.x, row_);
    const auto* up = element<Storage>(job_.other, row_);
    for_each_piece([&, rounds = job_.rounds_product](Piece at) TB_INLINE_LAMBDA {
      at.write(values_, product(silu<VectorMath<Isa>>(at.stream(gate)), at.stream(up), rounds));
    });
  }

  TB_INLINE void add_inputs() const {
    const auto* x = element<Storage>(job_.x, row_);
    if (!job_.adds_residual) {
      return for_each_piece([&](Piece at) TB_INLINE_LAMBDA { at.write(values_, at.stream(x)); });
    }
    const auto* residual = element<Storage>(job_.other, row_);
    auto* new_residual = element<Storage>(job_.new_residual, row_);
    for_each_piece([&, rounds = job_.rounds_sum](Piece at) TB_INLINE_LAMBDA {
      const Floats sum = at.stream(x) + at.stream(residual);
      at.write(new_residual, narrow<Isa, T>(sum));
      at.write(values_, rounds ? rounded(sum) : sum);
    });
  }

  TB_INLINE void normalize() const {
    const float factor = job_.inverse_rms.factor(
        [&](float shrink) TB_INLINE_LAMBDA { return sum_squares<Isa>(values_, columns_, shrink); });
    const auto* weight = element<Storage>(job_.weight, {});
    for_each_piece([&, rounds = job_.rounds_product](Piece at) TB_INLINE_LAMBDA {
      at.write(values_, product(at.template read<Float32>(values_) * factor,
                                at.template read<T>(weight), rounds));
    });
  }

  const FusedOp& job_;
  Position row_;
  float* values_;
  int64_t columns_;
};

template <class Isa>
consteval FusedKernels make_fused_kernels() {
  return {{ProducedRow<Isa, Float32>::write, ProducedRow<Isa, Float16>::write,
           ProducedRow<Isa, BFloat16>::write},
          {activate_row<Isa, Float32>, activate_row<Isa, Float16>, activate_row<Isa, BFloat16>},
          {combine_row<Isa, Float32>, combine_row<Isa, Float16>, combine_row<Isa, BFloat16>}};
}

}  // namespace tightbit::cpu
