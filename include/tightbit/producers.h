// Quantization fused with the step that makes a layer's input, so that the floats between the two
// are never stored. They are computed in float32, to the same bits on every device, and then
// quantized to one of the FP8 formats or INT8 exactly as `quantize` would.
#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "tightbit/quantize.h"

namespace tightbit {

/// z / sqrt(mean(z * z) + epsilon) * weight along each row, where z is x, plus any residual.
/// All the views have one dtype.
struct RmsNorm {
  View x;
  /// [1, columns]
  View weight;
  float epsilon = 1e-6F;
  std::optional<View> residual;
  /// Receives z, and is given exactly if `residual` is. It may be the same view as that, or as `x`.
  std::optional<MutableView> new_residual;
};

/// gate / (1 + exp(-gate)) * up. Both have one shape and dtype.
struct SiluMul {
  View gate;
  View up;
};

/// The op whose values are quantized.
using Producer = std::variant<RmsNorm, SiluMul>;

/// Only the executor of `context` matters.
std::size_t fused_quantize_workspace_bytes(const Producer& producer,
                                           const MutableQuantizedView& out,
                                           const QuantizeOptions& options = {},
                                           const Context& context = {});

/// `quantize`, of the producer's values.
void fused_quantize(const Producer& producer, const MutableQuantizedView& out,
                    const QuantizeOptions& options = {}, const Context& context = {});

std::size_t fused_quantize_static_workspace_bytes(const Producer& producer, const Format& format,
                                                  const StaticScales& scales,
                                                  const MutableView& data,
                                                  const Context& context = {});

/// `quantize_static`, of the producer's values.
void fused_quantize_static(const Producer& producer, const Format& format,
                           const StaticScales& scales, const MutableView& data,
                           const Context& context = {});

}  // namespace tightbit
