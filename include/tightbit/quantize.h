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
  /// The format's standard rule. The largest magnitude maps to the largest code, or in MX formats
  /// to its binade. GGUF's K-quants and IQ4 formats search.
  absmax,
  ceil,  ///< The least power of two under which no value is clipped. Not for GGUF's formats.
  mse,   ///< Of several scales near the first, the one with the least squared error.
};

struct QuantizeOptions {
  ScaleRule scale_rule = ScaleRule::absmax;
  /// For a format that `has_global_scale`: use the one in `out` as it is, and do not write it.
  bool keep_global_scale = false;
};

std::size_t quantize_workspace_bytes(const View& x, const MutableQuantizedView& out,
                                     const QuantizeOptions& options = {},
                                     const Context& context = {});

/// Chooses scales from `x` and writes all of `out`: asymmetric if it has a `zero_point`. It has a
/// `global_scale`, of one element unless that is kept, exactly if its format `has_global_scale`.
void quantize(const View& x, const MutableQuantizedView& out, const QuantizeOptions& options = {},
              const Context& context = {});

/// Scales that the caller has chosen.
struct StaticScales {
  Block block;
  View scale;
  std::optional<View> zero_point;
  std::optional<View> global_scale;
};

/// Writes the codes of `x` under `scales` to `data`. Needs no workspace.
void quantize_static(const View& x, const Format& format, const StaticScales& scales,
                     const MutableView& data, const Context& context = {});

/// Writes the values of `q`. A finite value that `out` cannot hold saturates. Needs no workspace.
void dequantize(const QuantizedView& q, const MutableView& out, const Context& context = {});

}  // namespace tightbit
