// The checks that several ops share.
#pragma once

#include "base/check.h"
#include "base/views.h"
#include "tightbit/context.h"
#include "tightbit/experts.h"

namespace tightbit::ops {

/// Checks the arguments of one call, all of which must be on one device.
class Validator {
 public:
  Validator(const char* op, const Device& device) : op_(op), device_(device) {}

  [[nodiscard]] const char* op() const { return op_; }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    tightbit::require(holds, op_, parts...);
  }

  /// `owner` and `name` spell the argument: "w." and "scale".
  void view(const char* owner, const char* name, const View& view) const;
  void view(const char* owner, const char* name, const View& view, DType dtype,
            const Shape& shape) const;
  void floats(const char* name, const View& view) const;
  void on_device(const char* owner, const char* name, const Device& device) const;
  /// No two elements may share an address through a zero stride.
  void writable(const char* name, const MutableView& view) const;
  /// The same for the codes, scales and zero points of the argument `out`.
  void writable(const MutableQuantizedView& out) const;

  void activation(const Activation& activation) const;
  void format(const char* owner, const Format* format) const;
  void block(const char* owner, const Format& format, const Block& block) const;
  void scale_dtype(const char* owner, const Format& format, DType dtype) const;
  /// A row of `values` must be a multiple of the format's `block_size`.
  void whole_blocks(const Format& format, const Shape& values) const;
  /// Whether scales of this shape can be swizzled.
  void swizzled(const char* owner, const QuantizedView& q) const;
  void scales(const char* owner, const Format& format, const Shape& values, const Block& block,
              const View& scale, const std::optional<View>& zero_point) const;
  void quantized(const char* owner, const QuantizedView& q) const;
  void workspace(const Context& context, std::size_t required_bytes) const;

 private:
  const char* op_;
  Device device_;
};

}  // namespace tightbit::ops
