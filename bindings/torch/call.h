// Between torch's tensors and the library's views, on the stable ABI alone.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <sstream>
#include <utility>
#include <vector>

#include "tightbit/tightbit.h"

namespace tightbit::binding {

using Tensor = torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Integers = std::vector<std::int64_t>;
using Spec = std::span<const std::int64_t>;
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
///
/// Ops describe an operand with a list of integers, its "spec":
///   standard layout  [format, block rows, block columns]
///   packed           those, then [layout id, rows, columns, has zero point, global scales,
///                    scale dtype: 0 for the format's, 1 for its other, 2 for float32 besides]
class Call {
 public:
  static constexpr std::size_t kStandardSpec = 3;
  static constexpr std::size_t kPackedSpec = 9;

  /// The call runs on the device of `first`.
  Call(const char* op, const Tensor& first);

  template <class... Message>
  void require(bool holds, const Message&... message) const {
    if (holds) return;
    std::ostringstream text;
    ((text << "tightbit." << op_ << ": ") << ... << message);
    throw ArgumentError(text.str());
  }

  [[nodiscard]] DType dtype(ScalarType type) const;
  [[nodiscard]] const Format& format(std::int64_t id) const;
  [[nodiscard]] const Format& format(Spec spec) const;
  [[nodiscard]] Block block(Spec spec) const;
  [[nodiscard]] PackedLayout layout(Spec spec) const;

  /// Copies a tensor whose leading axes cannot be folded into one, or that starts at no multiple
  /// of its element's size, as one that is mapped from a file may.
  MutableView view(const Tensor& tensor, Fold fold = Fold::into_batch);
  std::optional<MutableView> view(const MaybeTensor& tensor, Fold fold = Fold::into_batch);
  /// For a tensor that `view` would copy, a dense stand-in, which `finish` copies to it.
  MutableView output(const Tensor& tensor, Fold fold = Fold::into_batch);
  /// Ends an op that writes to its caller's tensors.
  void finish();
  /// Codes may come as uint8 in place of their own dtype.
  static MutableView as_codes(MutableView view, const Format& format);
  MutableQuantizedView quantized(const Parts& parts, Spec spec, Fold fold = Fold::into_batch);
  /// The same for one matrix whose scales are swizzled bytes, in a contiguous tensor of any shape.
  MutableQuantizedView swizzled(const Parts& parts, Spec spec);
  PackedView packed(const Tensor& buffer, Spec spec);

  /// A dense, uninitialised tensor on the call's device.
  [[nodiscard]] Tensor allocate(const Integers& sizes, DType dtype) const;
  /// From torch's allocator.
  std::span<std::byte> workspace(std::size_t bytes);
  /// torch's current stream or its threads, and that much workspace.
  Context context(std::size_t workspace_bytes = 0);

 private:
  [[nodiscard]] Device device_of(const Tensor& tensor) const;
  [[nodiscard]] std::optional<MutableView> try_view(const Tensor& tensor, Fold fold) const;

  const char* op_;
  Device device_;
  std::vector<Tensor> kept_;
  /// Each output that has a stand-in, and that stand-in.
  std::vector<std::pair<Tensor, Tensor>> stand_ins_;
};

Integers sizes_of(const Tensor& tensor);
/// `like`, with its last two axes replaced by those of `shape`.
Integers sizes_for(const Tensor& like, const Shape& shape);

}  // namespace tightbit::binding
