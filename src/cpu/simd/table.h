// Builds an instruction set's table of kernels, at compile time.
#pragma once

#include <type_traits>

#include "cpu/simd/epilogue.h"
#include "cpu/simd/reorder.h"
#include "cpu/simd/scales.h"
#include "cpu/simd/tile.h"

namespace tightbit::cpu {

template <class Decode, int Tokens>
consteval TileKernels tile_kernels() {
  TileKernels kernels;
  if constexpr (Tokens > 1) kernels = tile_kernels<Decode, Tokens - 1>();
  kernels.max_tokens = Tokens;
  kernels.by_tokens[Tokens - 1] = multiply_tile<Decode, Tokens>;
  return kernels;
}

template <class Dot, class... Fs>
consteval Arithmetic arithmetic(FormatList<Fs...> /*formats*/) {
  // Decoding needs registers of its own, unless it is a single instruction.
  constexpr int kDirectTokens = Dot::kStepValues == kRunBytes ? kMaxTileTokens : 4;
  Arithmetic table{.step_values = Dot::kStepValues,
                   .weight_offset = Dot::kWeightOffset,
                   .prepare = Dot::prepare,
                   .expanded = tile_kernels<Expanded<Dot>, kMaxTileTokens>()};
  ((table.weights[kFormatId<Fs>] = {tile_kernels<Decoder<Dot, Fs>, kDirectTokens>(),
                                    expand<Decoder<Dot, Fs>>}),
   ...);
  return table;
}

template <class Isa, class T, class... Fs>
consteval void add_float_kernels(Kernels& kernels, FormatList<Fs...> /*formats*/) {
  FloatKernels& table = kernels.floats[static_cast<int>(T::kDType)];
  table = {.measure = measure<Isa, T>, .widen = widen<Isa, T>, .finish = finish<Isa, T>};
  ((table.codecs[kFormatId<Fs>] = {encode<Isa, CodesOf<Fs>, T>, dequantize<Isa, CodesOf<Fs>, T>,
                                   add_errors<Isa, CodesOf<Fs>, T>}),
   ...);
}

template <class Isa, ScaleCoding... Codings, class... Fs>
consteval void add_scale_kernels(Kernels& kernels, FormatList<Fs...> /*formats*/) {
  ((kernels.scales[static_cast<int>(Codings)] = {widen_scales<Isa, Codings>,
                                                 narrow_scales<Isa, Codings>}),
   ...);
  ((kernels.choose[kFormatId<Fs>] = choose_scalings<Isa, Fs>), ...);
}

/// Declare Isa in an unnamed namespace: every kernel is then private to its file.
template <class Isa>
consteval Kernels make_kernels() {
  using IntegerDot = std::conditional_t<Isa::kHasByteDot, ByteDot<Isa>, WordDot<Isa>>;
  Kernels kernels{.int8 = arithmetic<IntegerDot>(FormatList<Int8>{}),
                  .fp32 = arithmetic<Fp32Dot<Isa>>(ByteFormats{}),
                  .sum_codes = sum_codes<Isa>,
                  .pack_panel = pack_panel<Isa>,
                  .unpack_panel = unpack_panel<Isa>};
  if constexpr (Isa::kHasBf16Dot) kernels.bf16 = arithmetic<Bf16Dot<Isa>>(ByteFormats{});
  add_float_kernels<Isa, Float32>(kernels, VectorFormats{});
  add_float_kernels<Isa, Float16>(kernels, VectorFormats{});
  add_float_kernels<Isa, BFloat16>(kernels, VectorFormats{});
  using enum ScaleCoding;
  add_scale_kernels<Isa, float32, float16, bfloat16, e4m3, e8m0>(kernels, VectorFormats{});
  return kernels;
}

}  // namespace tightbit::cpu
