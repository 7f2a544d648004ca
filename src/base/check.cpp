#include "base/check.h"

#include <array>

namespace tightbit {

std::string_view name_of(DType dtype) {
  static constexpr std::array kNames{
      "float32",     "float16",         "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz",
      "float8_e5m2", "float8_e5m2fnuz", "int8",     "uint8",         "int32",
      "int64"};
  static_assert(kNames.size() == static_cast<std::size_t>(DType::int64) + 1);
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "an unknown dtype";
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

std::ostream& operator<<(std::ostream& stream, const Device& device) {
  return device.kind == Device::Kind::cpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  if (shape.batch != 1) stream << shape.batch << ", ";
  return stream << shape.rows << ", " << shape.columns << ']';
}

std::ostream& operator<<(std::ostream& stream, const Strides& strides) {
  return stream << '(' << strides.batch << ", " << strides.row << ", " << strides.column << ')';
}

std::ostream& operator<<(std::ostream& stream, const Block& block) {
  if (block == Block::tensor()) return stream << "'tensor'";
  if (block == Block::row()) return stream << "'row'";
  return stream << '(' << block.rows << ", " << block.columns << ')';
}

}  // namespace tightbit
