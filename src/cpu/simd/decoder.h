// One row of Normalize, and one token of Rotate.
#pragma once

#include "backend/decoder.h"
#include "cpu/simd/rows.h"

namespace tightbit::cpu {

/// Reads a row of type T through its norm.
template <class Isa, class T>
class NormalizedRow {
 public:
  TB_INLINE NormalizedRow(const void* row, int64_t columns, const RowNorm& norm)
      : row_(row), norm_(norm) {
    if (!norm.present()) return;
    factor_ = norm.inverse_rms.factor([&](float shrink) TB_INLINE_LAMBDA {
      return sum_squares<Isa, T>(static_cast<const typename T::Storage*>(row), columns, shrink);
    });
  }

  TB_INLINE typename Isa::Floats operator()(Piece<Isa> at) const {
    const typename Isa::Floats values = at.template read<T>(row_);
    return norm_.present() ? norm_.apply(values, factor_, at.template read<T>(norm_.weight))
                           : values;
  }

 private:
  const void* row_;
  RowNorm norm_;
  float factor_ = 1.0F;
};

template <class Isa, class T>
void normalize_row(const Normalize& job, int64_t row) {
  using Storage = typename T::Storage;
  const Position first{0, row, 0};
  const int64_t columns = job.x.shape.columns;
  const NormalizedRow<Isa, T> x(element<Storage>(job.x, first), columns, job.norm);
  const Storage* residual =
      job.residual.data == nullptr ? nullptr : element<Storage>(job.residual, first);
  Storage* out = element<Storage>(job.out, first);
  for_each_piece<Isa>(0, columns, [&, scale = job.residual_scale](Piece<Isa> at) TB_INLINE_LAMBDA {
    at.template write<T>(
        out, residual == nullptr ? x(at) : at.template read<T>(residual) + x(at) * scale);
  });
}

template <class Isa, class T>
void rotate_token(const Rotate& job, const Position& token) {
  const auto* cos = element<typename T::Storage>(job.cos, token);
  const auto* sin = element<typename T::Storage>(job.sin, token);
  for (int64_t index = 0; index < job.heads(); ++index) {
    const Rotate::Head head = job.head(token, index);
    if (head.to == nullptr) continue;
    const NormalizedRow<Isa, T> x(head.from, job.head_size, head.norm);
    for_each_piece<Isa>(0, head.pairs, [&](Piece<Isa> at) TB_INLINE_LAMBDA {
      const Piece<Isa> match = at.moved_by(head.pairs);
      const Piece<Isa> entry = at.moved_by(job.table_step);
      const auto first = x(at);
      const auto second = x(match);
      at.template write<T>(head.to,
                           first * at.template read<T>(cos) - second * at.template read<T>(sin));
      match.template write<T>(
          head.to, second * entry.template read<T>(cos) + first * entry.template read<T>(sin));
    });
    for_each_piece<Isa>(2 * head.pairs, job.head_size, [&](Piece<Isa> at) TB_INLINE_LAMBDA {
      at.template write<T>(head.to, x(at));
    });
    auto* first = static_cast<typename T::Storage*>(head.to);
    for (int copy = 1; copy < head.copies; ++copy)
      __builtin_memcpy(first + copy * job.copy_stride, first, job.head_size * sizeof(*first));
  }
}

}  // namespace tightbit::cpu
