// Non-owning views of memory: the only way that data enters or leaves the library.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tightbit {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  int8,
  uint8,
  int32,
  int64,
};

/// Bytes in one element.
[[gnu::always_inline]] constexpr int size_of(DType dtype) {
  if (dtype == DType::int64) return 8;
  if (dtype == DType::float32 || dtype == DType::int32) return 4;
  return dtype == DType::float16 || dtype == DType::bfloat16 ? 2 : 1;
}

/// The enumerator's name, which is also torch's name for the type.
std::string_view name_of(DType dtype);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// The extents of a stack of `batch` matrices.
struct Shape {
  std::int64_t batch = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  [[nodiscard]] constexpr std::int64_t count() const { return batch * rows * columns; }
  bool operator==(const Shape&) const = default;
};

/// Distances in elements. An input may have any strides, zero included.
struct Strides {
  std::int64_t batch = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;
};

constexpr Strides row_major(const Shape& shape) {
  return {shape.rows * shape.columns, shape.columns, 1};
}

/// A stack of matrices. `data` needs only the alignment of one element.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape;
  Strides strides;
  Device device;

  /// One dense row-major matrix. A vector, such as a bias, is a matrix of one row.
  static constexpr BasicView matrix(Void* data, DType dtype, std::int64_t rows,
                                    std::int64_t columns, Device device = Device::cpu()) {
    const Shape shape{1, rows, columns};
    return {data, dtype, shape, row_major(shape), device};
  }

  template <class Const>
    requires(std::is_same_v<Const, const void> && !std::is_const_v<Void>)
  constexpr operator BasicView<Const>() const {
    return {data, dtype, shape, strides, device};
  }
};

using View = BasicView<const void>;
using MutableView = BasicView<void>;

}  // namespace tightbit
