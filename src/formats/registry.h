// The list of formats. Everything that is generic over formats finds them here.
#pragma once

#include <concepts>
#include <type_traits>

#include "formats/fp8.h"
#include "formats/int8.h"

namespace tightbit {

/// What a format's file provides.
///   kFormat                       its entry in `formats()`, less the id
///   kTop                          the code value that a block's largest magnitude maps to
///   kIsInteger                    whether codes are integers, from kMinCode to kMaxCode
///   encode(quotient, zero_point)  the code for a value that has been divided by its scale
///   decode(unit, index)           the code value at `index` within one storage unit
template <class F>
concept FormatDefinition = requires(float quotient, const uint8_t* unit) {
  { F::kFormat } -> std::convertible_to<Format>;
  { F::kTop } -> std::convertible_to<float>;
  { F::kIsInteger } -> std::convertible_to<bool>;
  { F::encode(quotient, 0) } -> std::same_as<uint8_t>;
  { F::decode(unit, 0) } -> std::same_as<float>;
};

template <FormatDefinition... Fs>
struct FormatList {};

using Registry = FormatList<  //
    Fp8E4m3,                  //
    Fp8E4m3Fnuz,              //
    Fp8E5m2,                  //
    Fp8E5m2Fnuz,              //
    Int8>;

namespace registry {

template <class F, class First, class... Rest>
constexpr int position(FormatList<First, Rest...> /*list*/) {
  if constexpr (std::is_same_v<F, First>) {
    return 0;
  } else {
    return 1 + position<F>(FormatList<Rest...>{});
  }
}

TB_CALLS_EITHER_SIDE
template <class Visitor, class First, class... Rest>
TB_HD decltype(auto) visit(int id, Visitor& visitor, FormatList<First, Rest...> /*list*/) {
  if constexpr (sizeof...(Rest) == 0) {
    return visitor(First{});
  } else {
    if (id == 0) return visitor(First{});
    return visit(id - 1, visitor, FormatList<Rest...>{});
  }
}

}  // namespace registry

template <class F>
inline constexpr int kFormatId = registry::position<F>(Registry{});

/// Calls `visitor` with the definition of the format that has this id.
template <class Visitor>
TB_HD decltype(auto) visit_format(int id, Visitor&& visitor) {
  return registry::visit(id, visitor, Registry{});
}

}  // namespace tightbit
