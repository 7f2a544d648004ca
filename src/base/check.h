// Argument checks. The message is built only when a check fails.
#pragma once

#include <ostream>
#include <sstream>
#include <string>

#include "tightbit/error.h"
#include "tightbit/format.h"

namespace tightbit {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, const Device& device);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Strides& strides);
std::ostream& operator<<(std::ostream& stream, const Block& block);

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void reject(const char* op, const Parts&... parts) {
  throw ArgumentError(join("tightbit.", op, ": ", parts...));
}

/// require(n > 0, "linear", "N must be positive, got ", n)
template <class... Parts>
void require(bool holds, const char* op, const Parts&... parts) {
  if (!holds) reject(op, parts...);
}

}  // namespace tightbit
