// The checks of `quantize` and `quantize_static`, for each op that ends in one of them.
#pragma once

#include "backend/conversion.h"
#include "tightbit/detail/extras.h"

namespace tightbit::ops {

Quantize checked_quantize(const char* op, const View& x, const MutableQuantizedView& out,
                          const QuantizeOptions& options, const detail::QuantizeExtras& extras);

Encode checked_encode(const char* op, const View& x, const Format& format,
                      const StaticScales& scales, const MutableView& data);

}  // namespace tightbit::ops
