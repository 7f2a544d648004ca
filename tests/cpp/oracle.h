// The number types, worked out in double precision from their definitions. Nothing here shares code
// with the library.
#pragma once

#include <cstdint>

#include "tightbit/format.h"

namespace tightbit::testing {

/// The value of a bit pattern, of any dtype.
double value_of(DType dtype, std::uint32_t bits);

/// The bits of the nearest value, ties to even. Too large a value saturates in the 8-bit types and
/// int32, and becomes infinity in the others. NaN gives a NaN, or zero in an integer type.
std::uint32_t nearest(DType dtype, double value);

double largest_of(DType dtype);

/// The same three for a format's codes. An INT4 code has the value of its nibble less 8.
double value_of(const Format& format, std::uint32_t code);
std::uint32_t nearest(const Format& format, double value);
double largest_of(const Format& format);

/// And for its scales, stored as `dtype`. An E8M0 scale is rounded down.
double value_of_scale(const Format& format, DType dtype, std::uint32_t bits);
std::uint32_t nearest_scale(const Format& format, DType dtype, double value);

inline bool has_nibbles(const Format& format) { return format.data_dtype == DType::uint8; }
inline bool is_integer(const Format& format) { return format.name.starts_with("int"); }
inline bool is_microscaled(const Format& format) { return format.name.starts_with("mx"); }

}  // namespace tightbit::testing
