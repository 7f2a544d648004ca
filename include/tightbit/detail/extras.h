// Options for the drop-in functions, the tests and the benchmarks. Not public: they may change.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tightbit/linear.h"
#include "tightbit/quantize.h"

namespace tightbit::detail {

/// The bytes that a matrix of one-byte scales takes in TensorRT-LLM's swizzled order. A view of
/// such scales has the matrix's shape and points to that many bytes. Its strides mean nothing.
std::int64_t swizzled_bytes(const Shape& scales);

struct QuantizeExtras {
  /// Bounds on a block's largest magnitude, applied before its symmetric scale is chosen. The
  /// ceiling is one float32 on the device.
  float amax_floor = 0.0F;
  std::optional<View> amax_ceiling;
  /// Writes the scales swizzled, and zeros as their padding.
  bool swizzled_scales = false;
};

void quantize(const View& x, const MutableQuantizedView& out, const QuantizeOptions& options,
              const QuantizeExtras& extras, const Context& context);

struct LinearExtras {
  /// int32 [1, N], used in place of the sums of an INT8 weight's rows. If `x` has no zero point,
  /// it is subtracted as it is.
  std::optional<View> weight_sums;
  /// An index into `linear_choices`, run in place of the default.
  std::optional<int> choice;
  /// Both operands are quantized and not packed, and their scales are swizzled.
  bool swizzled_scales = false;
};

std::size_t linear_workspace_bytes(const LinearArguments& arguments, const LinearExtras& extras,
                                   const Context& context);
void linear(const LinearArguments& arguments, const LinearExtras& extras, const Context& context);

/// Every kernel and configuration that can run this call. The default is the first.
std::vector<Explanation> linear_choices(const LinearArguments& arguments, const Context& context);

inline constexpr int kReadFloorParts = 1024;

/// The benchmarks' floor: reads one row of bytes as fast as plain code can. The exclusive or of
/// `checksums`, int32 [1, kReadFloorParts], is that of the row's little-endian words.
void read_floor(const View& bytes, const MutableView& checksums, const Context& context);

struct TargetInfo {
  std::string name;
  /// Such as "avx2" or "fp8_mma".
  std::vector<std::string> features;
};

/// What this build has code for, on that kind of device. A device gets the last that it can run.
std::vector<TargetInfo> targets(Device::Kind kind);

/// Overrides TIGHTBIT_CPU_ISA or TIGHTBIT_CUDA_ARCH for the process. An empty name lifts the cap.
void cap_target(Device::Kind kind, std::string_view name);

/// What `explain` would say on the named target, present here or not, for a packed weight.
/// Only the shapes, formats and blocks of the arguments matter.
Explanation explain_on(std::string_view target, const LinearArguments& arguments);

}  // namespace tightbit::detail
