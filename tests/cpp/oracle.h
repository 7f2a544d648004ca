// The number types, worked out in double precision from their definitions. Nothing here shares code
// with the library.
#pragma once

#include <cstdint>

#include "tightbit/view.h"

namespace tightbit::testing {

/// The value of a bit pattern, of any dtype.
double value_of(DType dtype, std::uint32_t bits);

/// The bits of the nearest value, ties to even. Too large a value saturates in the 8-bit types and
/// int32, and becomes infinity in the others. NaN gives a NaN, or zero in an integer type.
std::uint32_t nearest(DType dtype, double value);

double largest_of(DType dtype);

}  // namespace tightbit::testing
