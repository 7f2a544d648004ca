// Addressing within a view.
#pragma once

#include <type_traits>

#include "base/bits.h"
#include "tightbit/view.h"

namespace tightbit {

/// One element of a stack of matrices.
struct Position {
  int64_t batch = 0;
  int64_t row = 0;
  int64_t column = 0;
};

TB_HD int64_t offset_of(const Strides& strides, const Position& at) {
  return at.batch * strides.batch + at.row * strides.row + at.column * strides.column;
}

/// The element's address. T must have the size of the view's dtype.
template <class T, class Void>
TB_HD auto* element(const BasicView<Void>& view, const Position& at) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  return static_cast<Element*>(view.data) + offset_of(view.strides, at);
}

/// The same for an element of any dtype.
template <class Void>
TB_HD auto* byte_address(const BasicView<Void>& view, const Position& at) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const uint8_t, uint8_t>;
  return static_cast<Byte*>(view.data) + offset_of(view.strides, at) * size_of(view.dtype);
}

/// The start of the `index`th row, counting through the batch.
TB_HD Position row_position(const Shape& shape, int64_t index) {
  if (shape.batch == 1) return {0, index, 0};
  return {index / shape.rows, index % shape.rows, 0};
}

/// Of int32 or int64. A GPU goes past L1, since a kernel may read the routing before it has waited
/// for the one ahead of it, when L1 may still hold an earlier call's.
TB_HD int64_t load_index(const void* data, DType dtype, int64_t index) {
  const auto load = [&]<class T>(const T* indexes) TB_INLINE_LAMBDA -> int64_t {
#ifdef __CUDA_ARCH__
    return __ldcg(indexes + index);
#else
    return indexes[index];
#endif
  };
  return dtype == DType::int64 ? load(static_cast<const int64_t*>(data))
                               : load(static_cast<const int32_t*>(data));
}

/// A vector of those.
struct Indexes {
  const void* data = nullptr;
  DType dtype = DType::int32;
  int64_t stride = 0;

  [[nodiscard]] TB_HD int64_t at(int64_t index) const {
    return load_index(data, dtype, index * stride);
  }
};

TB_HD constexpr bool is_float(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

template <class Void>
TB_HD bool has_contiguous_rows(const BasicView<Void>& view) {
  return view.strides.column == 1 || view.shape.columns <= 1;
}

/// Whether the elements lie end to end, in row-major order.
template <class Void>
TB_HD bool is_dense(const BasicView<Void>& view) {
  const auto& [batch, rows, columns] = view.shape;
  return has_contiguous_rows(view) && (rows <= 1 || view.strides.row == columns) &&
         (batch <= 1 || view.strides.batch == rows * columns);
}

/// Whether every row is contiguous and starts at a multiple of `bytes`.
template <class Void>
TB_HD bool has_aligned_rows(const BasicView<Void>& view, int bytes) {
  const int64_t size = size_of(view.dtype);
  return has_contiguous_rows(view) && is_aligned(view.data, bytes) &&
         (view.shape.rows <= 1 || view.strides.row * size % bytes == 0) &&
         (view.shape.batch <= 1 || view.strides.batch * size % bytes == 0);
}

}  // namespace tightbit
