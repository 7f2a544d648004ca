// Builds an instruction set's table of kernels, at compile time.
#pragma once

#include <type_traits>

#include "cpu/simd/convert/measure.h"
#include "cpu/simd/convert/scales.h"
#include "cpu/simd/matmul/epilogue.h"
#include "cpu/simd/matmul/fp4_microkernel.h"
#include "cpu/simd/matmul/limbs.h"
#include "cpu/simd/matmul/signed/dot.h"
#include "cpu/simd/matmul/signed/mmla_microkernel.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/scale_entries.h"

namespace tightbit::cpu {

template <class Decode, int Tokens>
consteval Microkernels<MicroTile> microkernels() {
  Microkernels<MicroTile> kernels;
  if constexpr (Tokens > 1) kernels = microkernels<Decode, Tokens - 1>();
  kernels.max_tokens = Tokens;
  kernels.by_tokens[Tokens - 1] = microkernel<Decode, Tokens>;
  return kernels;
}

template <class Decode>
consteval ProductKernels product_kernels() {
  using Dot = typename Decode::Dot;
  using Plain = Expanded<Dot, Decode::kRunValues>;
  using Reread =
      std::conditional_t<Decode::kHasZeroPoints && Dot::kIsUnsigned, WithZeroPoints<Plain>, Plain>;
  // Decoding needs registers of its own.
  constexpr int kDirectTokens = 4;
  ProductKernels kernels{.step_values = Dot::kStepValues,
                         .run_values = Decode::kRunValues,
                         .max_segment_columns = Decode::kMaxSegmentColumns,
                         .quantum = Decode::kQuantum,
                         .prepare = Dot::template prepare<Decode::kRunValues>,
                         .direct = microkernels<Decode, kDirectTokens>(),
                         .expand = expand<Decode>,
                         .expanded = microkernels<Reread, kMaxTileTokens>()};
  if constexpr (Dot::Isa::kHasMmla && Dot::kStepValues == kStepBytes) {
    kernels.expand = expand_to_pairs<Decode>;
    kernels.expanded = mmla_microkernels<Reread, kMaxTileTokens>();
  } else if constexpr (Decode::kSteps == 1) {
    // Each further tile decodes the weights again, which only one step to a run makes cheap.
    kernels.direct_tiles = 6;
  }
  if constexpr (Dot::kIsUnsigned) kernels.start_segments = start_segments<Decode>;
  if constexpr (kHasFastBytes<typename Dot::Isa> && Dot::kIsUnsigned &&
                Decode::kRunValues == kRunNibbles)
    kernels.add_outlier = add_outlier<Decode>;
  return kernels;
}

template <class Dot, class... Fs>
consteval void add_products(Arithmetic& table, FormatList<Fs...> /*formats*/) {
  ((table.symmetric[kFormatId<Fs>] = product_kernels<Decoder<Dot, CodesOf<Fs>>>()), ...);
}

template <class Dot, class... Fs>
consteval void add_products_with_zero_points(Arithmetic& table) {
  ((table.with_zero_points[kFormatId<Fs>] = product_kernels<WithZeroPoints<Decoder<Dot, Fs>>>()),
   ...);
}

template <class Dot, class... Fs>
consteval void add_fp4_products(Arithmetic& table) {
  ((table.symmetric[kFormatId<Fs>].fp4 = {2,
                                          {fp4_microkernel<Decoder<Dot, CodesOf<Fs>>, Fs, 1>,
                                           fp4_microkernel<Decoder<Dot, CodesOf<Fs>>, Fs, 2>}}),
   ...);
}

template <class Isa>
consteval Arithmetic integer_products() {
  using ForBytes =
      std::conditional_t<Isa::kHasSignedDot, SignedDot<Isa, false>,
                         std::conditional_t<Isa::kHasByteDot, ByteDot<Isa>, WordDot<Isa>>>;
  using ForNibbles =
      std::conditional_t<Isa::kHasSignedDot, SignedDot<Isa, true>,
                         std::conditional_t<Isa::kHasByteDot, ByteDot<Isa>, PairDot<Isa>>>;
  Arithmetic table;
  add_products<ForBytes>(table, FormatList<Int8>{});
  add_products<ForNibbles>(table, FormatList<Int4, Nvfp4, Mxfp4>{});
  if constexpr (kHasFastBytes<Isa>) add_fp4_products<ForNibbles, Nvfp4, Mxfp4>(table);
  add_products_with_zero_points<ForNibbles, Int4>(table);
  add_products<WideWordDot<Isa>>(table, FormatList<Nf4>{});
  return table;
}

template <class Isa>
consteval void add_product_kernels(Kernels& kernels) {
  kernels.int8 = integer_products<Isa>();
  add_products<Fp32Dot<Isa>>(kernels.fp32, VectorFormats{});
  add_products_with_zero_points<Fp32Dot<Isa>, Int8, Int4>(kernels.fp32);
  if constexpr (Isa::kHasBf16Dot) {
    add_products<Bf16Dot<Isa>>(kernels.bf16, ByteFormats{});
    add_products<Bf16Dot<Isa>>(kernels.bf16, FormatList<Int4, Nvfp4, Mxfp4, Mxfp8>{});
  }
}

template <class Isa, class T, class... Fs>
consteval void add_float_kernels(Kernels& kernels, FormatList<Fs...> /*formats*/) {
  FloatKernels& table = kernels.floats[static_cast<int>(T::kDType)];
  table = {.measure = measure<Isa, T>, .widen = widen<Isa, T>, .finish = finish<Isa, T>};
  if constexpr (kHasFastBytes<Isa> && T::kDType != DType::float32)
    table.to_limbs = to_limbs<Isa, T>;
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

template <class Isa>
consteval Kernels make_kernels() {
  Kernels kernels{.widen_zero_points = widen_zero_points<Isa>,
                  .sum_codes = sum_codes<Isa>,
                  .pack_panel = pack_panel<Isa>,
                  .unpack_panel = unpack_panel<Isa>};
  add_product_kernels<Isa>(kernels);
  add_float_kernels<Isa, Float32>(kernels, VectorFormats{});
  add_float_kernels<Isa, Float16>(kernels, VectorFormats{});
  add_float_kernels<Isa, BFloat16>(kernels, VectorFormats{});
  using enum ScaleCoding;
  add_scale_kernels<Isa, float32, float16, bfloat16, e4m3, e8m0>(kernels, VectorFormats{});
  return kernels;
}

}  // namespace tightbit::cpu
