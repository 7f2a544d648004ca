// The dot product instructions. In each, a lane is one channel: `add` multiplies the lane's step of
// weights by a token's step, which is the same in every lane, and adds the products to its
// accumulator.
//
// A run of bytes gives its steps in order. A run of nibbles is not unpacked first, so its step s
// holds every kSteps-th value from value s on, and `prepare` puts the activations in that order.
#pragma once

#include "cpu/simd/convert/convert.h"

namespace tightbit::cpu {

inline constexpr int kRunNibbles = 2 * kRunBytes;

template <class InstructionSet, class AccVector, int StepValues>
struct DotBase {
  using Isa = InstructionSet;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Acc = AccVector;
  static constexpr int kStepValues = StepValues;
  /// Whether the weights are raised to be unsigned. `TokenSegment::start` takes that out again.
  /// Accumulators wrap, so only the true one must fit.
  static constexpr bool kIsUnsigned = false;
  /// Whether a lane's accumulator is two 16-bit halves.
  static constexpr bool kIsShort = false;
  /// If so, `scaled(weights, scales)` multiplies a step, given that the products fit its type.
  static constexpr bool kHasFloatWeights = false;

  /// A token's step, as `add` takes it.
  TB_INLINE static Ints load_step(const uint8_t* x) { return splat<Ints>(load<int32_t>(x)); }
  TB_INLINE static Floats value(Acc sum) { return __builtin_convertvector(sum, Floats); }

  /// For activations that have the instruction's type already.
  template <int RunValues>
  static void prepare(const void* x, DType /*dtype*/, int count, uint8_t* out) {
    using Value = std::conditional_t<StepValues == kStepBytes, uint8_t, uint16_t>;
    constexpr int kSteps = RunValues / StepValues;
    const int runs = ceil_div(count, RunValues);
    auto* values = reinterpret_cast<Value*>(out);
    std::memset(values + (runs - 1) * RunValues, 0, RunValues * sizeof(Value));
    std::memcpy(values, x, count * sizeof(Value));
    if constexpr (RunValues == kRunNibbles) {
      for (int run = 0; run < runs; ++run, values += RunValues) {
        Value in_order[RunValues];
        TB_UNROLL
        for (int i = 0; i < RunValues; ++i) in_order[i] = values[i];
        TB_UNROLL
        for (int i = 0; i < RunValues; ++i)
          values[i] = in_order[i / StepValues + i % StepValues * kSteps];
      }
    }
  }
};

/// Four unsigned bytes by four signed ones.
template <class Isa>
struct ByteDot : DotBase<Isa, typename Isa::Ints, 4> {
  using Ints = typename Isa::Ints;
  static constexpr bool kIsUnsigned = true;

  TB_INLINE static Ints add(Ints sum, Ints w, Ints x) { return Isa::dot_bytes(sum, w, x); }
};

/// The same, summed as two pairs in 16 bits each. It is for small weights in short segments: with
/// weights below 128, no pair saturates.
template <class Isa>
struct PairDot : DotBase<Isa, typename Isa::Words, 4> {
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  static constexpr bool kIsUnsigned = true;
  static constexpr bool kIsShort = true;

  TB_INLINE static Words add(Words sum, Ints w, Ints x) { return Isa::add_byte_pairs(sum, w, x); }
  TB_INLINE static auto value(Words sum) { return to_floats<Isa>(Isa::add_word_pairs(sum)); }
};

/// Two bytes, extended to 16 bits so that nothing saturates: a run's even ones, then its odd ones.
template <class Isa>
struct WordDot : DotBase<Isa, typename Isa::Ints, 2> {
  using Ints = typename Isa::Ints;

  TB_INLINE static Ints add(Ints sum, Ints w, Ints x) { return Isa::dot_words(sum, w, x); }

  TB_INLINE static Ints extend(Ints runs, int step) {
    const auto words = as<typename Isa::Words>(runs);
    return as<Ints>(as<typename Isa::Shorts>(step == 0 ? words << 8 : words) >> 8);
  }

  /// A run of nibbles has the steps of two runs of bytes.
  template <int RunValues>
  static void prepare(const void* x, DType /*dtype*/, int count, uint8_t* out) {
    for (int i = 0; i < count; i += Isa::kBytes) {
      const auto runs = load_up_to<Ints>(static_cast<const int8_t*>(x) + i, count - i);
      store(out + 2 * i, Isa::zip_low(extend(runs, 0), extend(runs, 1)));
      store(out + 2 * i + Isa::kBytes, Isa::zip_high(extend(runs, 0), extend(runs, 1)));
    }
  }
};

/// The same for weights that fill their words.
template <class Isa>
struct WideWordDot : WordDot<Isa> {
  using Ints = typename Isa::Ints;

  TB_INLINE static Ints add(Ints sum, Ints w, Ints x) {
    if constexpr (requires { Isa::dot_wide_words(sum, w, x); }) {
      return Isa::dot_wide_words(sum, w, x);
    } else {
      const auto low = [](Ints words) TB_INLINE_LAMBDA {
        return as<Ints>(as<typename Isa::Uints>(words) << 16) >> 16;
      };
      return sum + low(w) * low(x) + (w >> 16) * (x >> 16);
    }
  }
};

/// Two bf16 values, summed in fp32.
template <class Isa>
struct Bf16Dot : DotBase<Isa, typename Isa::Floats, 2> {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr bool kHasFloatWeights = true;

  TB_INLINE static Floats add(Floats sum, Ints w, Ints x) { return Isa::dot_bf16(sum, w, x); }

  TB_INLINE static Ints scaled(Ints w, Floats scales) {
    using Uints = typename Isa::Uints;
    constexpr uint32_t kHigh = 0xFFFF0000U;
    const auto times_scales = [&](Uints bits) { return as<Uints>(as<Floats>(bits) * scales); };
    return as<Ints>(times_scales(as<Uints>(w) << 16) >> 16 |
                    (times_scales(as<Uints>(w) & kHigh) & kHigh));
  }
};

/// One fp32 value.
template <class Isa>
struct Fp32Dot : DotBase<Isa, typename Isa::Floats, 1> {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr bool kHasFloatWeights = true;

  TB_INLINE static Ints load_step(const uint8_t* x) {
    if constexpr (Isa::kMultipliesByLane) return Isa::load_first(x);
    return splat<Ints>(load<int32_t>(x));
  }
  TB_INLINE static Floats add(Floats sum, Ints w, Ints x) {
    if constexpr (Isa::kMultipliesByLane)
      return Isa::fma_by_first(as<Floats>(w), as<Floats>(x), sum);
    return Isa::fma(as<Floats>(w), as<Floats>(x), sum);
  }
  TB_INLINE static Ints scaled(Ints w, Floats scales) { return as<Ints>(as<Floats>(w) * scales); }

  template <int RunValues>
  static void prepare(const void* x, DType dtype, int count, uint8_t* out) {
    auto* floats = reinterpret_cast<float*>(out);
    visit_float(dtype, [&]<class T>(T) { widen<Isa, T>(x, count, floats); });
    for (int i = count; i % RunValues != 0; ++i) floats[i] = 0.0F;
  }
};

/// For unsigned weights: see ProductKernels::start_segments.
template <class Decode>
void start_segments(const uint8_t* steps, int count, int segment_steps, TokenSegment* out,
                    int64_t stride) {
  using Isa = typename Decode::Isa;
  using Shorts = typename Isa::Shorts;
  using Uints = typename Isa::Uints;
  // The sums of each step's two pairs of activations, as first + 2^16 * second.
  const auto pairs_from = [&](int step) TB_INLINE_LAMBDA {
    const auto bytes =
        load_up_to<typename Isa::Words>(steps + step * kStepBytes, (count - step) * kStepBytes);
    const auto pairs = as<Uints>((as<Shorts>(bytes << 8) >> 8) + (as<Shorts>(bytes) >> 8));
    return pairs - ((pairs & 0x8000) << 1);
  };
  const auto write = [&](uint32_t both) TB_INLINE_LAMBDA {
    const int32_t first = static_cast<int16_t>(both);
    const int32_t second = static_cast<int16_t>((both - first) >> 16);
    const auto half = [](int32_t sum) -> uint32_t {
      return static_cast<uint16_t>(-Decode::kOffset * sum);
    };
    out->start = Decode::Dot::kIsShort ? static_cast<int32_t>(half(first) | half(second) << 16)
                                       : -Decode::kOffset * (first + second);
    out->per_zero_point = static_cast<float>(first + second) * (-1.0F / Decode::kQuantum);
    out += stride;
  };

  if (segment_steps % Isa::kLanes == 0) {
    for (int step = 0; step < count;) {
      Uints sums{};
      for (const int end = min_of(step + segment_steps, count); step < end; step += Isa::kLanes)
        sums += pairs_from(step);
      write(reduce_lanes(sums, [](auto a, auto b) TB_INLINE_LAMBDA { return a + b; }));
    }
    return;
  }
  // A shorter segment's sums are the difference of two running ones.
  uint32_t sums[1 + kChunkSteps];
  sums[0] = 0;
  for (int step = 0; step < count; step += Isa::kLanes) store(sums + 1 + step, pairs_from(step));
  uint32_t running = 0;
  for (int step = 1; step <= count; ++step) sums[step] = running += sums[step];
  for (int step = 0; step < count; step += segment_steps)
    write(sums[min_of(step + segment_steps, count)] - sums[step]);
}

}  // namespace tightbit::cpu
