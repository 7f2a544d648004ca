// GGUF's blocks to floats, a few at a time, in two passes. The first knows the format, and leaves a
// byte for each level and a line for each group. The second knows only the size of a group.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/codecs.h"

namespace tightbit::cpu {

/// Each pass prefetches this many bytes ahead, which keeps memory busy during the other.
inline constexpr int kBlockLookahead = 2048;

/// The first pass takes this many codes at once, on any instruction set.
inline constexpr int kCodeRun = 16;
using RunBytes = Vector<uint8_t, kCodeRun>;

/// Whether one piece of each code of a run lies at the same place in neighbouring bytes.
template <class F>
consteval bool is_in_neighbouring_bytes(gguf::Bits gguf::Field::* piece) {
  for (int i = 0; i < F::kValues; ++i) {
    const gguf::Bits first = F::code(i - i % kCodeRun).*piece;
    const gguf::Bits own = F::code(i).*piece;
    if (own.count != first.count || own.shift != first.shift) return false;
    if (own.count > 0 && own.byte != first.byte + i % kCodeRun) return false;
  }
  return true;
}

/// Whether the high pieces of a run are the bits of two bytes, in order.
template <class F>
consteval bool has_neighbouring_high_bits() {
  for (int i = 0; i < F::kValues; ++i) {
    const gguf::Bits own = F::code(i).high;
    const int64_t first_byte = F::code(i - i % kCodeRun).high.byte;
    if (own.count != 1 || (own.byte - first_byte) * 8 + own.shift != i % kCodeRun) return false;
  }
  return true;
}

template <class F>
inline constexpr bool kIsReadInRuns =
    F::kGroup % kCodeRun == 0 && (F::Code::kIsUniform || F::Code::kBits == 4) &&
    is_in_neighbouring_bytes<F>(&gguf::Field::low) &&
    (is_in_neighbouring_bytes<F>(&gguf::Field::high) || has_neighbouring_high_bits<F>());

/// The bits of a run of codes, one to a byte, given the field of the first.
template <class F>
TB_INLINE RunBytes read_run(const uint8_t* block, const gguf::Field& field) {
  const auto piece = [&](const gguf::Bits& bits, int place) TB_INLINE_LAMBDA {
    const auto words = load<Vector<uint16_t, kCodeRun>>(block + bits.byte);
    const auto moved =
        bits.shift > place ? words >> (bits.shift - place) : words << (place - bits.shift);
    const auto mask = static_cast<uint8_t>(bits.mask() << place);
    return as<RunBytes>(moved) & mask;
  };
  const auto& [low, high] = field;
  if constexpr (has_neighbouring_high_bits<F>()) {
    using Longs = Vector<uint64_t, kCodeRun>;
    constexpr uint32_t kEveryByte = 0x01010101U;
    const auto own_bit = as<RunBytes>(splat<Longs>(uint64_t{0x8040201008040201U}));
    const uint32_t first = block[high.byte] * kEveryByte;
    const uint32_t second = block[high.byte + 1] * kEveryByte;
    const auto repeated = as<RunBytes>(Vector<uint32_t, kCodeRun>{first, first, second, second});
    const auto is_set = as<RunBytes>((repeated & own_bit) == own_bit);
    const auto top_bit = static_cast<uint8_t>(1 << low.count);
    return piece(low, 0) | (is_set & top_bit);
  }
  return high.count == 0 ? piece(low, 0) : piece(low, 0) | piece(high, low.count);
}

/// What the first pass leaves.
struct Unpacked {
  static constexpr int kValues = 1024;
  static constexpr int kMaxGroups = kValues / kCodeRun;

  /// Signed.
  alignas(kLineBytes) uint8_t levels[kValues];
  float steps[kMaxGroups];
  float offsets[kMaxGroups];
};

/// From the bits of uneven codes to their levels, in place, and on to the end of a vector.
template <class Isa, class Code>
void look_up_levels(uint8_t* codes, int count) {
  static constexpr LevelTable<Code> kTable;
  if constexpr (Isa::kHasByteLookup) {
    for (int i = 0; i < count; i += Isa::kBytes) {
      store(codes + i, Isa::look_up(kTable.bytes, load<typename Isa::Uchars>(codes + i)));
    }
  } else {
    for (int i = 0; i < count; ++i) codes[i] = kTable.bytes[codes[i]];
  }
}

/// Follows gguf::line_of. Returns a bound on the values' magnitudes, which is not finite if one of
/// the lines is not.
template <class Isa, class F>
float unpack_blocks(const uint8_t* bytes, int blocks, Unpacked& out) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Code = typename F::Code;
  constexpr int kMaxGroups = Unpacked::kValues / F::kGroup;
  uint16_t scales[kMaxGroups] = {};
  uint16_t mins[kMaxGroups] = {};
  uint8_t sub_scales[kMaxGroups] = {};
  uint8_t sub_mins[kMaxGroups] = {};
  for (int block = 0; block < blocks; ++block, bytes += F::kBytes) {
    const auto integer = [&](const gguf::Field& field) TB_INLINE_LAMBDA {
      return static_cast<uint8_t>(F::SubScale::value(gguf::read(bytes, field)));
    };
    for (int i = 0; i < F::kBytes; i += kLineBytes) prefetch(bytes, kBlockLookahead + i);
    const auto scale = static_cast<uint16_t>(gguf::read(bytes, F::scale()));
    const auto min = static_cast<uint16_t>(gguf::read(bytes, F::min()));
    TB_UNROLL
    for (int group = 0; group < F::kGroups; ++group) {
      const int at = block * F::kGroups + group;
      scales[at] = scale;
      mins[at] = min;
      sub_scales[at] = integer(F::sub_scale(group));
      sub_mins[at] = integer(F::sub_min(group));
    }
    TB_UNROLL
    for (int i = 0; i < F::kValues; i += kCodeRun) {
      RunBytes run = read_run<F>(bytes, F::code(i));
      if constexpr (Code::kIsUniform) {
        run = (run ^ uint8_t{Code::kFlip}) + static_cast<uint8_t>(Code::kMin);
      }
      store(out.levels + block * F::kValues + i, run);
    }
  }
  if constexpr (!Code::kIsUniform) look_up_levels<Isa, Code>(out.levels, blocks * F::kValues);

  const auto product = [](const uint16_t* halves, const uint8_t* integers) TB_INLINE_LAMBDA {
    const Floats floats = load_floats<Isa, Float16>(halves);
    return gguf::kHasSubScales<F> ? floats * to_floats<Isa>(Isa::load_bytes(integers)) : floats;
  };
  constexpr auto kFarthest = static_cast<float>(max_of(-Code::kMin, Code::kMax));
  Ints bounds{};
  for (int group = 0; group < blocks * F::kGroups; group += Isa::kLanes) {
    const Floats steps = product(scales + group, sub_scales + group);
    store(out.steps + group, steps);
    Floats bound = as<Floats>(magnitudes_of<Isa>(steps)) * kFarthest;
    if constexpr (gguf::kHasOffset<F>) {
      const Floats offsets = product(mins + group, sub_mins + group);
      store(out.offsets + group, F::kOffset == gguf::Offset::added ? offsets : -offsets);
      bound += as<Floats>(magnitudes_of<Isa>(offsets));
    }
    bounds = max_of(bounds, magnitudes_of<Isa>(bound));
  }
  const int32_t bound =
      reduce_lanes(bounds, [](auto a, auto b) TB_INLINE_LAMBDA { return max_of(a, b); });
  return float_of(static_cast<uint32_t>(bound));
}

/// The second pass. Follows reference::scaled_block_value, which mostly changes nothing.
template <class Isa, class T, int Group, bool HasOffset>
void write_values(const Unpacked& from, int groups, float bound, float global_scale,
                  typename T::Storage* out) {
  using Floats = typename Isa::Floats;
  const auto write = [&](const auto& finish) TB_INLINE_LAMBDA {
    for (int group = 0; group < groups; ++group) {
      const auto step = splat<Floats>(from.steps[group]);
      const auto offset = splat<Floats>(HasOffset ? from.offsets[group] : 0.0F);
      for (int i = 0; i < Group * int{sizeof(*out)}; i += kLineBytes)
        prefetch(out + group * Group, kBlockLookahead + i);
      TB_UNROLL
      for (int i = 0; i < Group; i += Isa::kLanes) {
        const Floats levels = to_floats<Isa>(Isa::load_bytes(from.levels + group * Group + i));
        // The product is exact, so fusing changes nothing.
        store(out + group * Group + i,
              finish(HasOffset ? Isa::fma(step, levels, offset) : step * levels));
      }
    }
  };
  if (bound <= T::kMax && global_scale == 1.0F) {
    return write([](Floats values) TB_INLINE_LAMBDA { return narrow_numbers<Isa, T>(values); });
  }
  const auto infinity = splat<Floats>(float_of(kFloatInfinityBits));
  const Floats finite_limit = is_finite(global_scale) ? splat<Floats>(T::kMax) : infinity;
  write([&](Floats values) TB_INLINE_LAMBDA {
    const Floats limit =
        magnitudes_of<Isa>(values) < int32_t{kFloatInfinityBits} ? finite_limit : infinity;
    return narrow<Isa, T>(clamped(values * global_scale, -limit, limit));
  });
}

template <class Isa, class F>
void dequantize_gguf(const uint8_t* bytes, int64_t blocks, float global_scale, DType dtype,
                     void* out) {
  constexpr int kBlocksAtOnce = Unpacked::kValues / F::kValues;
  Unpacked unpacked;
  for (int64_t first = 0; first < blocks; first += kBlocksAtOnce) {
    const auto count = static_cast<int>(min_of<int64_t>(blocks - first, kBlocksAtOnce));
    const float bound = unpack_blocks<Isa, F>(bytes + first * F::kBytes, count, unpacked);
    visit_float(dtype, [&]<class T>(T) {
      write_values<Isa, T, F::kGroup, gguf::kHasOffset<F>>(
          unpacked, count * F::kGroups, bound, global_scale,
          static_cast<typename T::Storage*>(out) + first * F::kValues);
    });
  }
}

}  // namespace tightbit::cpu
