#include "oracle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace tightbit::testing {
namespace {

struct Layout {
  int mantissa_bits;
  int bias;
  std::uint32_t sign;
  std::uint32_t largest;
  std::uint32_t nan;
  bool has_infinity;
};

Layout layout_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return {23, 127, 0x80000000, 0x7F7FFFFF, 0x7FC00000, true};
    case DType::float16:
      return {10, 15, 0x8000, 0x7BFF, 0x7E00, true};
    case DType::bfloat16:
      return {7, 127, 0x8000, 0x7F7F, 0x7FC0, true};
    case DType::float8_e4m3fn:
      return {3, 7, 0x80, 0x7E, 0x7F, false};
    case DType::float8_e4m3fnuz:
      return {3, 8, 0x80, 0x7F, 0x80, false};
    case DType::float8_e5m2:
      return {2, 15, 0x80, 0x7B, 0x7F, true};
    default:
      return {2, 16, 0x80, 0x7F, 0x80, false};
  }
}

bool is_integer(DType dtype) { return dtype == DType::int8 || dtype == DType::int32; }

/// Appendix E of the QLoRA paper. Each is a float32.
constexpr std::array kNf4{-1.0,
                          -0.6961928009986877,
                          -0.5250730514526367,
                          -0.39491748809814453,
                          -0.28444138169288635,
                          -0.18477343022823334,
                          -0.09105003625154495,
                          0.0,
                          0.07958029955625534,
                          0.16093020141124725,
                          0.24611230194568634,
                          0.33791524171829224,
                          0.44070982933044434,
                          0.5626170039176941,
                          0.7229568362236023,
                          1.0};
constexpr std::array kE2m1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};

}  // namespace

double value_of(DType dtype, std::uint32_t bits) {
  if (dtype == DType::float32) return std::bit_cast<float>(bits);
  if (dtype == DType::int8) return static_cast<std::int8_t>(bits);
  if (dtype == DType::uint8) return bits;
  if (dtype == DType::int32) return static_cast<std::int32_t>(bits);
  const Layout layout = layout_of(dtype);
  const std::uint32_t magnitude = bits & (layout.sign - 1);
  const double sign = (bits & layout.sign) != 0 ? -1.0 : 1.0;
  if (layout.has_infinity && magnitude == layout.largest + 1) return sign * HUGE_VAL;
  if (magnitude > layout.largest || bits == layout.nan) return std::nan("");
  const int exponent = static_cast<int>(magnitude >> layout.mantissa_bits);
  const std::uint32_t one = 1U << layout.mantissa_bits;
  return sign * std::ldexp(magnitude % one + (exponent > 0 ? one : 0),
                           std::max(exponent, 1) - layout.bias - layout.mantissa_bits);
}

double largest_of(DType dtype) {
  if (dtype == DType::int8) return std::numeric_limits<std::int8_t>::max();
  if (dtype == DType::int32) return std::numeric_limits<std::int32_t>::max();
  return value_of(dtype, layout_of(dtype).largest);
}

std::uint32_t nearest(DType dtype, double value) {
  if (dtype == DType::uint8) return static_cast<std::uint32_t>(std::clamp(value, 0.0, 255.0));
  if (is_integer(dtype)) {
    if (std::isnan(value)) return 0;
    const double top = largest_of(dtype);
    const auto integer =
        static_cast<std::int32_t>(std::clamp(std::nearbyint(value), -top - 1, top));
    return dtype == DType::int8 ? static_cast<std::uint8_t>(integer) : integer;
  }
  const Layout layout = layout_of(dtype);
  if (std::isnan(value)) return layout.nan;
  const double size = std::min(std::abs(value), 2 * largest_of(dtype));
  const int exponent = std::max(size == 0 ? -layout.bias : std::ilogb(size), 1 - layout.bias);
  const double steps = std::nearbyint(std::ldexp(size, layout.mantissa_bits - exponent));
  const auto binades = static_cast<std::uint32_t>(exponent + layout.bias - 1);
  const std::uint32_t code =
      std::min((binades << layout.mantissa_bits) + static_cast<std::uint32_t>(steps),
               layout.largest + (size_of(dtype) > 1 ? 1 : 0));
  const bool has_sign = code != 0 || layout.nan != layout.sign;
  return code | (std::signbit(value) && has_sign ? layout.sign : 0);
}

double value_of(const Format& format, std::uint32_t code) {
  if (!has_nibbles(format)) return value_of(format.data_dtype, code);
  if (is_integer(format)) return code - 8.0;
  if (format.name == "nf4") return kNf4.at(code);
  return code < 8 ? kE2m1.at(code) : -kE2m1.at(code - 8);
}

std::uint32_t nearest(const Format& format, double value) {
  if (!has_nibbles(format)) return nearest(format.data_dtype, value);
  if (format.name == "nf4") {
    const double number = std::isnan(value) ? 0 : value;
    std::uint32_t code = 0;
    while (code < 15 && number > static_cast<float>((kNf4.at(code) + kNf4.at(code + 1)) / 2))
      ++code;
    return code;
  }
  if (std::isnan(value)) return is_integer(format) ? 8 : 0;
  if (is_integer(format)) return nearest(DType::uint8, std::min(std::nearbyint(value), 7.0) + 8);
  std::uint32_t code = 0;
  for (; code < 7; ++code) {
    const double midpoint = (kE2m1.at(code) + kE2m1.at(code + 1)) / 2;
    if (std::abs(value) < midpoint || (std::abs(value) == midpoint && code % 2 == 0)) break;
  }
  return code + (std::signbit(value) ? 8 : 0);
}

double largest_of(const Format& format) { return value_of(format, nearest(format, HUGE_VAL)); }

double value_of_scale(const Format& format, DType dtype, std::uint32_t bits) {
  if (dtype != DType::uint8) return value_of(dtype, bits);
  if (!is_microscaled(format)) return value_of(DType::float8_e4m3fn, bits);
  return bits == 255 ? std::nan("") : std::ldexp(1.0, static_cast<int>(bits) - 127);
}

std::uint32_t nearest_scale(const Format& format, DType dtype, double value) {
  if (dtype != DType::uint8) return nearest(dtype, value);
  if (!is_microscaled(format)) return nearest(DType::float8_e4m3fn, value);
  return std::isnan(value) ? 255 : std::clamp(std::ilogb(value), -127, 127) + 127;
}

}  // namespace tightbit::testing
