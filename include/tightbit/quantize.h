// Conversions between floats (float32, float16, bfloat16) and the formats. Each gives the same
// bytes on every device. Outputs may have any strides that do not overlap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tightbit/context.h"
#include "tightbit/format.h"

namespace tightbit {

/// Rounds `x` to the FP8 type of `out` with no scale: nearest, ties to even, saturating.
void cast(const View& x, const MutableView& out, const Context& context = {});

enum class ScaleRule : std::uint8_t {
  absmax,  ///< The largest magnitude maps to the largest code.
  ceil,    ///< That scale, rounded up to a power of two.
};

struct QuantizeOptions {
  ScaleRule scale_rule = ScaleRule::absmax;
};

std::size_t quantize_workspace_bytes(const View& x, const MutableQuantizedView& out,
                                     const QuantizeOptions& options = {});

/// Chooses scales from `x` and writes all of `out`: asymmetric if it has a `zero_point`.
void quantize(const View& x, const MutableQuantizedView& out, const QuantizeOptions& options = {},
              const Context& context = {});

/// Scales that the caller has chosen.
struct StaticScales {
  Block block;
  View scale;
  std::optional<View> zero_point;
};

/// Writes the codes of `x` under `scales` to `data`. Needs no workspace.
void quantize_static(const View& x, const Format& format, const StaticScales& scales,
                     const MutableView& data, const Context& context = {});

/// Writes the values of `q`. A finite value that `out` cannot hold saturates. Needs no workspace.
void dequantize(const QuantizedView& q, const MutableView& out, const Context& context = {});

}  // namespace tightbit
