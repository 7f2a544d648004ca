// Between torch's tensors and the library's views, on the stable ABI alone.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <sstream>
#include <utility>
#include <vector>

#include "descriptor.h"

namespace tightbit::binding {

using Tensor = torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Integers = std::vector<std::int64_t>;
using torch::headeronly::ScalarType;

/// How a tensor of more than two axes becomes a view.
enum class Fold : std::uint8_t { into_batch, into_rows };

/// The tensors of a quantized operand.
struct Parts {
  const Tensor& data;
  const MaybeTensor& scale;
  const MaybeTensor& zero_point;
  const MaybeTensor& global_scale;
};

/// One call of one op. It keeps alive whatever its views point to.
class Call {
 public:
  /// The call runs on the device of `first`.
  Call(const char* op, const Tensor& first);

  [[nodiscard]] Descriptor parse(const std::string& text) const {
    return parse_descriptor(op_, text);
  }

  template <class... Message>
  void require(bool holds, const Message&... message) const {
    if (holds) return;
    std::ostringstream text;
    ((text << "tightbit." << op_ << ": ") << ... << message);
    throw ArgumentError(text.str());
  }

  [[nodiscard]] DType dtype(ScalarType type) const;
  [[nodiscard]] Device device_of(const Tensor& tensor) const;

  /// Copies a tensor whose leading axes cannot be folded into one, or that starts at no multiple
  /// of its element's size, as one that is mapped from a file may.
  MutableView view(const Tensor& tensor, Fold fold = Fold::into_batch);
  std::optional<MutableView> view(const MaybeTensor& tensor, Fold fold = Fold::into_batch);
  /// The same, and also copies a tensor whose rows are not contiguous.
  View rows(const Tensor& tensor, Fold fold = Fold::into_batch);
  /// For a tensor that `view` would copy, a dense stand-in, which `finish` copies to it.
  MutableView output(const Tensor& tensor, Fold fold = Fold::into_batch);
  /// Ends an op that writes to its caller's tensors.
  void finish();
  /// Codes may come as uint8 in place of their own dtype.
  static MutableView as_codes(MutableView view, const Format& format);
  MutableQuantizedView quantized(const Parts& parts, const Format& format, Block block,
                                 Fold fold = Fold::into_batch);
  MutableQuantizedView quantized(const Parts& parts, const Descriptor& codes) {
    return quantized(parts, *codes.format, codes.block);
  }
  /// The same for one matrix whose scales are swizzled bytes, in a contiguous tensor of any shape.
  MutableQuantizedView swizzled(const Parts& parts, const Format& format, Block block);
  PackedView packed(const Tensor& buffer, const PackedLayout& layout);

  /// A dense, uninitialised tensor on the call's device.
  [[nodiscard]] Tensor allocate(const Integers& sizes, DType dtype) const;
  /// From torch's allocator.
  std::span<std::byte> workspace(std::size_t bytes);
  /// Or from `kept`, for a CPU's work that is so short that an allocation would show.
  std::span<std::byte> workspace(std::size_t bytes, std::vector<std::byte>& kept);
  /// torch's current stream or its threads, and that much workspace.
  Context context(std::size_t workspace_bytes = 0);

 private:
  [[nodiscard]] std::optional<MutableView> try_view(const Tensor& tensor, Fold fold) const;

  const char* op_;
  Device device_;
  std::vector<Tensor> kept_;
  /// Each output that has a stand-in, and that stand-in.
  std::vector<std::pair<Tensor, Tensor>> stand_ins_;
};

/// torch makes a RuntimeError of any exception from a library on its stable ABI. So the message of
/// each thread's last ArgumentError is kept here, and Python asks for it to raise a ValueError.
std::string& last_argument_error();

/// `Op` as torch's dispatcher calls it.
template <auto Op>
void boxed(StableIValue* stack, std::uint64_t inputs, std::uint64_t outputs) {
  try {
    TORCH_BOX(Op)(stack, inputs, outputs);
  } catch (const ArgumentError& error) {
    last_argument_error() = error.what();
    throw;
  }
}

Integers sizes_of(const Tensor& tensor);
/// `like`, with its last two axes replaced by those of `shape`.
Integers sizes_for(const Tensor& like, const Shape& shape);

}  // namespace tightbit::binding
