// The fused ops with the options of the drop-in functions. Not public: they may change.
#pragma once

#include "tightbit/producers.h"

namespace tightbit::detail {

struct FusedExtras {
  /// Normalizes the sum with the residual as it is stored, not as it is in float32.
  bool rounds_sum = false;
  /// Rounds to the input's dtype before the product with the weight or with `up`, and after it.
  bool rounds_product = false;
  /// As in QuantizeExtras. Given scales ignore it.
  std::optional<View> amax_ceiling;
};

// None of the extras changes the size of the workspace.

void fused_quantize(const Producer& op, const MutableQuantizedView& out,
                    const QuantizeOptions& options, const FusedExtras& extras,
                    const Context& context);
void fused_quantize_static(const Producer& op, const Format& format, const StaticScales& scales,
                           const MutableView& data, const FusedExtras& extras,
                           const Context& context);

}  // namespace tightbit::detail
