// The calling thread's floating-point control register, for the length of a call.
#pragma once

#include <cstdint>

namespace tightbit::detail {

/// While it lives, this thread keeps subnormals and rounds to nearest, as all the arithmetic
/// assumes. It then gives back the flush-to-zero, denormals-are-zero and rounding modes.
class IeeeScope {
 public:
  IeeeScope();
  ~IeeeScope();
  IeeeScope(const IeeeScope&) = delete;
  IeeeScope& operator=(const IeeeScope&) = delete;

 private:
  /// The bits of the register that it cleared.
  std::uint64_t modes_;
};

/// Within an IeeeScope, gives the caller's modes back for a while. A new thread inherits them.
class CallerModeScope {
 public:
  CallerModeScope();
  ~CallerModeScope();
  CallerModeScope(const CallerModeScope&) = delete;
  CallerModeScope& operator=(const CallerModeScope&) = delete;

 private:
  /// The bits of the register that it set.
  std::uint64_t modes_;
};

}  // namespace tightbit::detail
