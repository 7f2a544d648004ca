// The fused ops' values for one row, with the bits of the reference.
#pragma once

#include "cpu/fused/kernels.h"
#include "cpu/simd/decoder.h"
#include "cpu/simd/experts.h"

namespace tightbit::cpu {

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

  using Piece = cpu::Piece<Isa>;

  TB_INLINE static Floats stream(Piece at, const Storage* row) {
    prefetch(row + at.first, kLookahead);
    return at.template read<T>(row);
  }

  TB_INLINE ProducedRow(const FusedOp& job, const Position& row, float* values)
      : job_(job), row_(row), values_(values), columns_(job.x.shape.columns) {}

  template <class Body>
  TB_INLINE void for_each_piece(const Body& body) const {
    cpu::for_each_piece<Isa>(0, columns_, body);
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
      at.template write<Float32>(
          values_, product(silu<VectorMath<Isa>>(stream(at, gate)), stream(at, up), rounds));
    });
  }

  TB_INLINE void add_inputs() const {
    const auto* x = element<Storage>(job_.x, row_);
    if (!job_.adds_residual) {
      return for_each_piece(
          [&](Piece at) TB_INLINE_LAMBDA { at.template write<Float32>(values_, stream(at, x)); });
    }
    const auto* residual = element<Storage>(job_.other, row_);
    auto* new_residual = element<Storage>(job_.new_residual, row_);
    for_each_piece([&, rounds = job_.rounds_sum](Piece at) TB_INLINE_LAMBDA {
      const Floats sum = stream(at, x) + stream(at, residual);
      at.template write<T>(new_residual, sum);
      at.template write<Float32>(values_, rounds ? rounded(sum) : sum);
    });
  }

  TB_INLINE void normalize() const {
    const float factor = job_.inverse_rms.factor([&](float shrink) TB_INLINE_LAMBDA {
      return sum_squares<Isa, Float32>(values_, columns_, shrink);
    });
    const auto* weight = element<Storage>(job_.weight, {});
    for_each_piece([&, rounds = job_.rounds_product](Piece at) TB_INLINE_LAMBDA {
      at.template write<Float32>(values_, product(at.template read<Float32>(values_) * factor,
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
          {combine_row<Isa, Float32>, combine_row<Isa, Float16>, combine_row<Isa, BFloat16>},
          {normalize_row<Isa, Float32>, normalize_row<Isa, Float16>, normalize_row<Isa, BFloat16>},
          {rotate_token<Isa, Float32>, rotate_token<Isa, Float16>, rotate_token<Isa, BFloat16>}};
}

}  // namespace tightbit::cpu
