// A GPU has no integer division, so the host turns a divisor into a product and a shift.
#pragma once

#include <bit>

#include "base/bits.h"

namespace tightbit::cuda {

/// Exact for any dividend under 2^31.
class FastDivisor {
 public:
  explicit FastDivisor(int64_t divisor = 1)
      : value_(static_cast<uint32_t>(clamped<int64_t>(divisor, 1, int64_t{1} << 31))),
        shift_(std::bit_width(value_ - 1)),
        multiplier_(static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), value_))) {}

  [[nodiscard]] TB_HD uint32_t value() const { return value_; }
  [[nodiscard]] TB_HD uint32_t divide(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend << 1} * multiplier_ >> 32) >> shift_;
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace tightbit::cuda
