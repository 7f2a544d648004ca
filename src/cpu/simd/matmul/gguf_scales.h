// What a tile of GGUF's blocks reads beside codes: the weight's scales, and the activations' sums.
#pragma once

#include "cpu/simd/matmul/gguf_decoders.h"

namespace tightbit::cpu {

/// The float16 field of a vector of channels. `block` is that of their panel.
template <class Isa, class F, int Byte>
TB_INLINE typename Isa::Floats read_half(const uint8_t* block, int64_t row) {
  if constexpr (F::kBytes % kRunBytes != 0) {
    return Isa::widen_fp16(
        load<typename Isa::HalfWords>(block + Byte + row * gguf::kShortRunBytes));
  } else {
    const auto halves =
        Isa::unzip(load<typename Isa::Ints>(block + Byte - Byte % kRunBytes + row * kRunBytes));
    return Isa::widen_fp16(Byte % kRunBytes == 0 ? halves.low : halves.high);
  }
}

/// The sub-scales or sub-mins of a block's groups, in the first row of a panel.
template <class F, bool Mins>
struct SubFields {
  gguf::Field fields[F::kGroups];
  /// Whether those of four groups lie at the same place in a run's four bytes.
  bool are_in_runs = true;

  constexpr SubFields() {
    const gguf::PanelRow<F> row{0};
    for (int group = 0; group < F::kGroups; ++group) {
      fields[group] = Mins ? row.sub_min(group) : row.sub_scale(group);
      const gguf::Field& first = fields[group - group % kRunBytes];
      for (const auto piece : {&gguf::Field::low, &gguf::Field::high}) {
        const gguf::Bits& bits = fields[group].*piece;
        are_in_runs &= bits.count == 0 || (bits.byte % kRunBytes == group % kRunBytes &&
                                           bits.byte - (first.*piece).byte == group % kRunBytes &&
                                           bits.shift == (first.*piece).shift);
      }
    }
  }
};

/// Those of the four groups from `first` on, as the signed bytes of each lane.
template <class Isa, class F, bool Mins>
TB_INLINE typename Isa::Ints read_sub_fields(const uint8_t* runs, int first) {
  using Uints = typename Isa::Uints;
  using Number = typename F::SubScale;
  static constexpr SubFields<F, Mins> kPlaces{};
  const auto piece = [&](const gguf::Bits& bits, int count, int to) TB_INLINE_LAMBDA {
    const int shift = static_cast<int>(bits.byte % kRunBytes) * 8 + bits.shift;
    const auto lanes = load<Uints>(runs + bits.byte - bits.byte % kRunBytes);
    const uint32_t mask = (((1U << count) - 1) << to) * (kPlaces.are_in_runs ? kEachByte : 1);
    return (shift >= to ? lanes >> (shift - to) : lanes << (to - shift)) & mask;
  };
  Uints bits{};
  TB_UNROLL
  for (int i = 0; i < (kPlaces.are_in_runs ? 1 : kRunBytes); ++i) {
    const auto& [low, high] = kPlaces.fields[first + i];
    if (high.count == 0 || (high.byte == low.byte && high.shift == low.shift + low.count)) {
      bits |= piece(low, Number::kBits, 8 * i);
    } else {
      bits |= piece(low, low.count, 8 * i) | piece(high, high.count, 8 * i + low.count);
    }
  }
  return as<typename Isa::Ints>(signed_bytes<Number>(as<typename Isa::Uchars>(bits)));
}

/// Fills in the chunk's scales for a vector of channels. It follows `gguf::line_of`.
template <class Dot, class F>
__attribute__((noinline)) void read_scales(const GgufChunk& chunk, int64_t channel) {
  using Isa = typename Dot::Isa;
  using Floats = typename Isa::Floats;
  using Rules = GgufRules<Dot, F>;
  constexpr bool kAsSubScales = Rules::kScaled == Scaled::by_sub_scales;
  constexpr int kGroupSlices = F::kGroup / Rules::kSliceColumns;
  constexpr gguf::PanelRow<F> kRow{0};
  const GgufChunk w = chunk;
  const int64_t row = channel % kPanelChannels;
  const auto set = [&](int64_t group, auto multiplier,
                       [[maybe_unused]] Floats offset) TB_INLINE_LAMBDA {
    TB_UNROLL
    for (int slice = 0; slice < kGroupSlices; ++slice)
      store(&w.scales->multipliers[group * kGroupSlices + slice][channel], multiplier);
    if constexpr (gguf::kHasOffset<F>) store(&w.scales->offsets[group][channel], offset);
  };
  for (int64_t index = 0; index < (gguf::kHasSubScales<F> ? 1 : w.sub_blocks); ++index) {
    const uint8_t* block = w.panels[channel / kPanelChannels] + index * kPanelChannels * F::kBytes;
    const Floats scale = read_half<Isa, F, kRow.scale(0).low.byte>(block, row);
    Floats min{};
    if constexpr (gguf::kHasOffset<F>) min = read_half<Isa, F, kRow.min(0).low.byte>(block, row);
    if constexpr (F::kOffset == gguf::Offset::subtracted) min = -min;

    if constexpr (gguf::kHasSubScales<F>) {
      constexpr bool kAreUnsigned = F::SubScale::kMin == 0;
      static_assert(kAreUnsigned || !gguf::kHasOffset<F>);
      if constexpr (kAsSubScales) store(&w.scales->scales[channel], scale);
      TB_UNROLL
      for (int first = 0; first < F::kGroups; first += kRunBytes) {
        const auto sub_scales = read_sub_fields<Isa, F, false>(block + row * kRunBytes, first);
        const auto sub_mins =
            read_sub_fields<Isa, F, gguf::kHasOffset<F>>(block + row * kRunBytes, first);
        TB_UNROLL
        for (int i = 0; i < kRunBytes; ++i) {
          const Floats offset = min * to_floats<Isa>(Isa::unsigned_byte(sub_mins, i));
          if constexpr (kAsSubScales && kAreUnsigned && Isa::kHasPairDot) {
            set(first + i, Isa::repeat_byte(sub_scales, i), offset);
          } else if constexpr (kAsSubScales) {
            set(first + i, Isa::repeat_word(WordDot<Isa>::extend(sub_scales, i % 2), i / 2),
                offset);
          } else {
            set(first + i, scale * signed_byte<Isa>(sub_scales, i), offset);
          }
        }
      }
    } else {
      set(index, scale, min);
    }
  }
}

/// The sums of the first and of the second pair of each run of some INT8 codes.
struct PairSums {
  int32_t first = 0;
  int32_t second = 0;
};

template <int Columns>
TB_INLINE PairSums sum_pairs(const int8_t* codes) {
  using Shorts = Vector<int16_t, 16>;
  Shorts pairs{};
  TB_UNROLL
  for (int i = 0; i < Columns; i += sizeof(Shorts)) {
    const auto words = load<Vector<uint16_t, sizeof(Shorts)>>(codes + i);
    pairs += (as<Shorts>(words << 8) >> 8) + (as<Shorts>(words) >> 8);
  }
  pairs += Shorts{pairs[4], pairs[5], pairs[6], pairs[7], pairs[0], pairs[1], pairs[2], pairs[3]};
  return {pairs[0] + pairs[2], pairs[1] + pairs[3]};
}

template <int Columns>
TB_INLINE float sum_bf16(const uint16_t* values) {
  using Floats = Vector<float, 16>;
  Floats sums{};
  TB_UNROLL
  for (int i = 0; i < Columns; i += sizeof(Floats) / sizeof(uint16_t)) {
    const auto pairs = load<Vector<uint32_t, sizeof(Floats)>>(values + i);
    sums += as<Floats>(pairs << 16) + as<Floats>(pairs & 0xFFFF0000U);
  }
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/// See GgufKernels::prepare.
template <class Dot, class F>
void prepare_token(const void* x, DType dtype, int sub_blocks, uint8_t* chunk) {
  using Rules = GgufRules<Dot, F>;
  const int columns = sub_blocks * kSubBlockColumns;
  Dot::template prepare<kRunBytes>(x, dtype, columns, chunk + sizeof(TokenHeader));
  TokenHeader& header = *reinterpret_cast<TokenHeader*>(chunk);
  const auto* codes = static_cast<const int8_t*>(x);

  if constexpr (Rules::kOrigin != 0) {
    for (int column = 0; column < columns; column += Rules::kSliceColumns) {
      const auto [first, second] = sum_pairs<Rules::kSliceColumns>(codes + column);
      const auto half = [](int32_t sum) -> uint32_t {
        return static_cast<uint16_t>(-Rules::kOrigin * sum);
      };
      header.starts[column / Rules::kSliceColumns] =
          Dot::kIsShort ? static_cast<int32_t>(half(first) | half(second) << 16)
                        : -Rules::kOrigin * (first + second);
    }
  }
  if constexpr (gguf::kHasOffset<F> && !Rules::kIsFp32) {
    for (int column = 0; column < columns; column += F::kGroup) {
      float& sum = header.sums[column / F::kGroup];
      if constexpr (Dot::kHasFloatWeights) {
        sum = sum_bf16<F::kGroup>(static_cast<const uint16_t*>(x) + column);
      } else {
        const auto [first, second] = sum_pairs<F::kGroup>(codes + column);
        sum = static_cast<float>(first + second);
      }
      sum *= header.scales[column / kSubBlockColumns];
    }
  }
  for (int sub_block = 0; sub_block < sub_blocks; ++sub_block)
    header.scales[sub_block] *= Rules::kQuantum;
}

}  // namespace tightbit::cpu
