// How GGUF's blocks become the weights and scales of a dot product. All of it derives from the
// format's fields, as they lie in a panel.
#pragma once

#include "cpu/matmul/gguf_microkernels.h"
#include "cpu/simd/matmul/nibble_decoders.h"

namespace tightbit::cpu {

inline constexpr int kSubBlockRuns = kSubBlockColumns / kRunBytes;
inline constexpr uint32_t kEachByte = 0x01010101;

/// Where the weight's scales enter a product, and so what a slice's multiplier is.
enum class Scaled : uint8_t {
  /// Each fp32 weight is given its step and offset. The multiplier is the step.
  in_weights,
  /// Each slice's accumulator is multiplied by its step, as a float.
  by_steps,
  /// Each slice's two 16-bit accumulators are multiplied by its sub-scale, which the multiplier
  /// holds twice.
  /// The block's scale multiplies the integer total.
  by_sub_scales,
};

/// All that a microkernel knows of a format once it is decoded. Formats that agree share their
/// loops.
template <class DotProduct, Scaled How, int SliceColumns, bool HasStarts>
struct Accumulation {
  using Dot = DotProduct;
  using Isa = typename Dot::Isa;
  static constexpr Scaled kScaled = How;
  static constexpr int kSubBlockSlices = kSubBlockColumns / SliceColumns;
  static constexpr bool kHasStarts = HasStarts;
  static constexpr int kRunSteps = kRunBytes / Dot::kStepValues;
  static constexpr int kSubBlockSteps = kSubBlockRuns * kRunSteps;
  static constexpr int kTokenBytes =
      sizeof(TokenHeader) + kChunkSubBlocks * kSubBlockSteps * kStepBytes;
  static constexpr int kExpandedPanelBytes = kChunkSubBlocks * kSubBlockSteps * kLineBytes;
};

/// How a format is summed on a dot product. A code's level is (weight - kOrigin) * kQuantum.
template <class Dot, class F>
struct GgufRules {
  using Code = typename F::Code;
  static constexpr bool kIsFp32 = Dot::kStepValues == 1;

  /// Negated, levels that lie around zero reach one more power of two within 16 bits.
  static constexpr bool kNegates = Dot::kIsShort && Code::kMin < -8;
  static constexpr int kQuantum = kNegates ? -1 : 1;
  static constexpr int kOrigin = !Dot::kIsUnsigned ? 0 : kNegates ? Code::kMax : -Code::kMin;

  /// Each 16-bit half of an accumulator takes half of the columns, and an activation may be -128.
  static constexpr bool fits_words(int columns) {
    const int highest = kNegates ? -Code::kMin : Code::kMax;
    const int lowest = kNegates ? -Code::kMax : Code::kMin;
    return columns / 2 * highest * -128 >= INT16_MIN && columns / 2 * lowest * -128 <= INT16_MAX;
  }
  static constexpr int kSliceColumns =
      Dot::kIsShort && !fits_words(F::kGroup) ? F::kGroup / 2 : F::kGroup;
  static_assert(!Dot::kIsShort || fits_words(kSliceColumns));

  static constexpr Scaled kScaled = kIsFp32 && gguf::kHasOffset<F> ? Scaled::in_weights
                                    : Dot::kIsShort && gguf::kHasSubScales<F>
                                        ? Scaled::by_sub_scales
                                        : Scaled::by_steps;
  using Direct = Accumulation<Dot, kScaled, kSliceColumns, kOrigin != 0>;
  /// Expanded fp32 weights are always complete.
  using Expanded =
      std::conditional_t<kIsFp32, Accumulation<Dot, Scaled::in_weights, kSubBlockColumns, false>,
                         Direct>;
};

/// Where the bits of four neighbouring codes lie, in the first row of a panel.
struct RunPlace {
  int main_byte = 0;
  int main_shift = 0;
  int high_byte = 0;
  int high_shift = 0;

  constexpr RunPlace operator-(const RunPlace& other) const {
    return {main_byte - other.main_byte, main_shift - other.main_shift, high_byte - other.high_byte,
            high_shift - other.high_shift};
  }
  bool operator==(const RunPlace&) const = default;
};

/// A run's place is the sum of its sub-block's and its own, so one loop serves all the sub-blocks.
template <class F>
struct RunPlaces {
  RunPlace sub_blocks[kChunkSubBlocks];
  RunPlace runs[kSubBlockRuns];
  bool sub_blocks_shift = false;
  /// Whether the format is as all this assumes.
  bool is_regular = true;

  constexpr RunPlaces() {
    const auto place = [](int column) {
      const auto [main, high] = gguf::PanelRow<F>{0}.code(column);
      return RunPlace{static_cast<int>(main.byte), main.shift,
                      static_cast<int>(high.count > 0 ? high.byte : main.byte), high.shift};
    };
    for (int run = 0; run < kSubBlockRuns; ++run) runs[run] = place(run * kRunBytes);
    for (int sub_block = 0; sub_block < kChunkSubBlocks; ++sub_block) {
      sub_blocks[sub_block] = place(sub_block * kSubBlockColumns) - place(0);
      sub_blocks_shift |=
          sub_blocks[sub_block].main_shift != 0 || sub_blocks[sub_block].high_shift != 0;
      for (int i = 0; i < kSubBlockColumns; ++i) {
        is_regular &=
            place(sub_block * kSubBlockColumns + i) - sub_blocks[sub_block] - runs[i / kRunBytes] ==
            RunPlace{i % kRunBytes, 0, i % kRunBytes, 0};
      }
    }
  }
};

/// The values of evenly spaced numbers, from their bits. To flip a byte's top bit is to add it.
template <class Number, class Bytes>
TB_INLINE Bytes signed_bytes(Bytes bits) {
  return bits + static_cast<uint8_t>(Number::kFlip + Number::kMin);
}

template <class Isa>
__attribute__((noinline)) typename Isa::Uchars look_up_each(const uint8_t (&table)[kNibbles],
                                                            typename Isa::Uchars indices) {
  for (int i = 0; i < Isa::kBytes; ++i) indices[i] = table[indices[i]];
  return indices;
}

/// The weights of one sub-block, decoded in registers.
template <class Dot, class F>
class DirectSubBlock {
  using Rules = GgufRules<Dot, F>;
  using Code = typename F::Code;
  using Isa = typename Dot::Isa;
  using Ints = typename Isa::Ints;
  using Uints = typename Isa::Uints;
  using Floats = typename Isa::Floats;
  static constexpr RunPlaces<F> kPlaces{};
  static_assert(kPlaces.is_regular);

 public:
  using Format = F;
  using Traits = typename Rules::Direct;
  static constexpr bool kIsExpanded = false;
  /// If so, the chunk is one block.
  static constexpr bool kSubBlocksDiffer = kPlaces.sub_blocks_shift;
  /// Of a sub-block of one panel, on average.
  static constexpr int kPanelBytes = F::kBytes * kPanelChannels * kSubBlockColumns / F::kValues;

  TB_INLINE explicit DirectSubBlock(int64_t sub_block)
      : sub_block_(kPlaces.sub_blocks[sub_block]) {}

  /// One run of each channel, as bytes. `panel` points to the first channel's first run.
  [[nodiscard]] TB_INLINE Ints run(const uint8_t* panel, int index) const {
    const RunPlace& own = kPlaces.runs[index];
    const auto piece = [&](const uint8_t* from, int slab_shift, int shift, int count,
                           int to) TB_INLINE_LAMBDA {
      auto bits = load<Uints>(from);
      const auto mask = [count](int at) { return (((1U << count) - 1) << at) * kEachByte; };
      const auto moved = [&] { return shift >= to ? bits >> (shift - to) : bits << (to - shift); };
      // Left to itself, the compiler negates with an instruction of its own, and loads again what
      // it shifts as bytes.
      if constexpr (Rules::kNegates || Isa::kShiftsBytes) bits = Isa::in_order(bits);
      if (!kPlaces.sub_blocks_shift || __builtin_constant_p(slab_shift)) {
        if (kPlaces.sub_blocks_shift) shift += slab_shift;
        if constexpr (Isa::kShiftsBytes) {
          // A byte's top bits need no mask.
          if (shift + count == 8 && to == 0)
            return as<Uints>(as<typename Isa::Uchars>(Rules::kNegates ? ~bits : bits) >> shift);
        } else if constexpr (Isa::kHasPairDot && !Rules::kNegates) {
          // A mask can read its operand from memory, and a shift cannot.
          bits = Isa::in_order(bits & mask(shift));
          return moved();
        }
      } else {
        // A count in every lane makes a faster instruction than one count for all.
        bits >>= Isa::in_order(splat<Uints>(static_cast<uint32_t>(slab_shift)));
      }
      return (Rules::kNegates ? ~moved() : moved()) & mask(to);
    };
    Uints codes = piece(panel + sub_block_.main_byte + own.main_byte, sub_block_.main_shift,
                        own.main_shift, kMainBits, 0);
    if constexpr (kMainBits < Code::kBits) {
      codes |= piece(panel + sub_block_.high_byte + own.high_byte, sub_block_.high_shift,
                     own.high_shift, Code::kBits - kMainBits, kMainBits);
    }
    return as<Ints>(levels(as<typename Isa::Uchars>(codes)));
  }

  /// One of that run's steps.
  [[nodiscard]] TB_INLINE static Ints step(Ints run, int index) {
    if constexpr (Dot::kIsUnsigned) {
      return run;
    } else if constexpr (Rules::kIsFp32 && Code::kMin == 0) {
      return as<Ints>(to_floats<Isa>(Isa::unsigned_byte(run, index)));
    } else {
      return Decoder<Dot, Int8>{}(run, index);
    }
  }

  /// The value that `dequantize` gives, for an fp32 step. The product is exact.
  [[nodiscard]] TB_INLINE static Ints complete(Ints levels, const ChunkScales& scales,
                                               int64_t group, int64_t channel) {
    const auto step = load<Floats>(&scales.multipliers[group][channel]);
    if constexpr (!gguf::kHasOffset<F>) return as<Ints>(as<Floats>(levels) * step);
    return as<Ints>(
        Isa::fma(as<Floats>(levels), step, load<Floats>(&scales.offsets[group][channel])));
  }

 private:
  static constexpr int kMainBits = F::code(0).low.count;

  /// Each plus kOrigin.
  TB_INLINE static auto levels(typename Isa::Uchars codes) {
    if constexpr (!Code::kIsUniform) {
      static constexpr LevelTable<Code, Rules::kOrigin> kTable{};
      if constexpr (Isa::kHasByteLookup) {
        return Isa::look_up(kTable.bytes, codes);
      } else {
        return look_up_each<Isa>(kTable.bytes, codes);
      }
    } else if constexpr (Dot::kIsUnsigned) {
      return codes ^ uint8_t{Code::kFlip};
    } else {
      return signed_bytes<Code>(codes);
    }
  }

  RunPlace sub_block_;
};

/// The weights of one sub-block that `expand_gguf` has decoded already.
template <class Summed>
class ExpandedSubBlock {
 public:
  using Traits = Summed;
  static constexpr bool kIsExpanded = true;
  static constexpr bool kSubBlocksDiffer = false;
  /// The most of a sub-block of one panel that a micro-tile prefetches.
  static constexpr int kPanelBytes = 4 * kLineBytes;

  TB_INLINE explicit ExpandedSubBlock(int64_t sub_block)
      : first_(sub_block * Traits::kSubBlockSteps * kLineBytes) {}

  [[nodiscard]] TB_INLINE const uint8_t* run(const uint8_t* panel, int index) const {
    return panel + first_ + index * Traits::kRunSteps * kLineBytes;
  }
  [[nodiscard]] TB_INLINE static auto step(const uint8_t* run, int index) {
    return load<typename Traits::Isa::Ints>(run + index * kLineBytes);
  }

 private:
  int64_t first_;
};

}  // namespace tightbit::cpu
