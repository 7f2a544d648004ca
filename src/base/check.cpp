#include "base/check.h"

namespace tightbit {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "float32";
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::float8_e4m3fn:
      return "float8_e4m3fn";
    case DType::float8_e4m3fnuz:
      return "float8_e4m3fnuz";
    case DType::float8_e5m2:
      return "float8_e5m2";
    case DType::float8_e5m2fnuz:
      return "float8_e5m2fnuz";
    case DType::int8:
      return "int8";
    case DType::uint8:
      return "uint8";
    case DType::int32:
      return "int32";
  }
  return "an unknown dtype";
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
