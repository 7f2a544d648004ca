#pragma once

#include <stdexcept>

namespace tightbit {

/// An argument broke a rule. The message names the op, the rule and the values received.
/// It is thrown before anything is written.
class ArgumentError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The device or its driver refused the work.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tightbit
