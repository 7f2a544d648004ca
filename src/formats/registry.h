// The list of formats. Everything that is generic over formats finds them here.
#pragma once

#include <concepts>
#include <type_traits>

#include "formats/fp8.h"
#include "formats/gguf/iq4.h"
#include "formats/gguf/k_quants.h"
#include "formats/gguf/small_blocks.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/mx.h"
#include "formats/nf4.h"
#include "formats/nvfp4.h"

namespace tightbit {

/// What a format provides if its codes and scales are apart. For the other kind, see gguf/block.h.
///   kFormat                       its entry in `formats()`, less the id
///   kQMax                         the code value that a block's largest magnitude maps to
///   kIsInteger                    whether codes are integers, from kMinCode to kMaxCode
///   encode(quotient, zero_point)  the code for a value that has been divided by its scale
///   decode(code)                  the value of a code. Kernels take it to be exact in float16 and
///                                 bfloat16, unless they know the format to be Nf4
///   kCodeBits                     8, or 4 for two codes to a byte with the even element low
///   kScaleCoding                  how a scale of the format's `scale_dtype` is stored
template <class F>
concept ElementFormat = requires(float quotient, uint8_t code) {
  { F::kFormat } -> std::convertible_to<Format>;
  { F::kQMax } -> std::convertible_to<float>;
  { F::kIsInteger } -> std::convertible_to<bool>;
  { F::encode(quotient, 0) } -> std::same_as<uint8_t>;
  { F::decode(code) } -> std::same_as<float>;
  { F::kCodeBits } -> std::convertible_to<int>;
  { F::kScaleCoding } -> std::convertible_to<ScaleCoding>;
};

template <class F>
concept FormatDefinition = ElementFormat<F> || gguf::BlockFormat<F>;

template <FormatDefinition... Fs>
struct FormatList {};

using Registry = FormatList<  //
    Fp8E4m3,                  //
    Fp8E4m3Fnuz,              //
    Fp8E5m2,                  //
    Fp8E5m2Fnuz,              //
    Int8,                     //
    Int4,                     //
    Nvfp4,                    //
    Mxfp4,                    //
    Mxfp8,                    //
    Nf4,                      //
    gguf::Q4Symmetric,        //
    gguf::Q4WithMin,          //
    gguf::Q5Symmetric,        //
    gguf::Q5WithMin,          //
    gguf::Q8Symmetric,        //
    gguf::Q2K,                //
    gguf::Q3K,                //
    gguf::Q4K,                //
    gguf::Q5K,                //
    gguf::Q6K,                //
    gguf::Iq4Nl,              //
    gguf::Iq4Xs>;

namespace registry {

template <class F, class First, class... Rest>
constexpr int position(FormatList<First, Rest...> /*list*/) {
  if constexpr (std::is_same_v<F, First>) {
    return 0;
  } else {
    return 1 + position<F>(FormatList<Rest...>{});
  }
}

/// Only the type of the result matters: those of `list` that are, or are not, GGUF's.
template <bool Gguf, class... Kept, class First, class... Rest>
constexpr auto select(FormatList<Kept...> /*kept*/, FormatList<First, Rest...> /*list*/) {
  using Next = std::conditional_t<gguf::BlockFormat<First> == Gguf, FormatList<Kept..., First>,
                                  FormatList<Kept...>>;
  if constexpr (sizeof...(Rest) == 0) {
    return Next{};
  } else {
    return select<Gguf>(Next{}, FormatList<Rest...>{});
  }
}

}  // namespace registry

template <class F>
inline constexpr int kFormatId = registry::position<F>(Registry{});

template <class... Fs>
constexpr int count_of(FormatList<Fs...> /*list*/) {
  return sizeof...(Fs);
}
inline constexpr int kFormatCount = count_of(Registry{});

using ElementFormats = decltype(registry::select<false>(FormatList<>{}, Registry{}));
using GgufFormats = decltype(registry::select<true>(FormatList<>{}, Registry{}));

/// Calls `visitor` with the definition of the format that has this id, which must be one of `list`.
TB_CALLS_EITHER_SIDE
template <class Visitor, class First, class... Rest>
TB_HD decltype(auto) visit_format(int id, FormatList<First, Rest...> /*list*/, Visitor&& visitor) {
  if constexpr (sizeof...(Rest) == 0) {
    return visitor(First{});
  } else {
    if (id == kFormatId<First>) return visitor(First{});
    return visit_format(id, FormatList<Rest...>{}, visitor);
  }
}

template <class... Fs>
TB_HD bool is_among(int id, FormatList<Fs...> /*list*/) {
  return ((id == kFormatId<Fs>) || ...);
}

TB_HD bool is_gguf(int id) { return is_among(id, GgufFormats{}); }

/// For a format that is not GGUF's.
template <class Visitor>
TB_HD decltype(auto) visit_format(int id, Visitor&& visitor) {
  return visit_format(id, ElementFormats{}, visitor);
}

template <class Visitor>
TB_HD decltype(auto) visit_gguf(int id, Visitor&& visitor) {
  return visit_format(id, GgufFormats{}, visitor);
}

/// One code to a byte, under float32 scales in blocks of any shape.
using ByteFormats = FormatList<Fp8E4m3, Fp8E4m3Fnuz, Fp8E5m2, Fp8E5m2Fnuz, Int8>;

/// For a format that is not GGUF's.
TB_HD int code_bits(int id) {
  return visit_format(id, []<class F>(F) { return F::kCodeBits; });
}

}  // namespace tightbit
