// The dot product instructions. In each, a lane is one channel: `add` multiplies the lane's step of
// weights by a token's step, which is the same in every lane, and adds the products to its sum.
#pragma once

#include "cpu/simd/convert.h"

namespace tightbit::cpu {

/// Copies `count` values, and pads them to a whole run.
template <class T>
TB_INLINE void copy_values(const void* x, int count, uint8_t* out) {
  std::memset(out + (count - 1) / kRunBytes * kRunBytes * sizeof(T), 0, kRunBytes * sizeof(T));
  std::memcpy(out, x, count * sizeof(T));
}

/// Four bytes. The instruction wants one operand unsigned, so the weights are raised by 128. Sums
/// wrap, and so are exact once the offset is out again.
template <class InstructionSet>
struct ByteDot {
  using Isa = InstructionSet;
  using Ints = typename Isa::Ints;
  using Sum = Ints;
  static constexpr int kStepValues = 4;
  static constexpr int kWeightOffset = 128;

  TB_INLINE static Sum add(Sum sum, Ints w, Ints x) { return Isa::dot_bytes(sum, w, x); }

  static void prepare(const void* x, DType /*dtype*/, int count, uint8_t* out) {
    copy_values<int8_t>(x, count, out);
  }
};

/// Two bytes, extended to 16 bits so that nothing saturates: a run's even ones, then its odd ones.
template <class InstructionSet>
struct WordDot {
  using Isa = InstructionSet;
  using Ints = typename Isa::Ints;
  using Sum = Ints;
  static constexpr int kStepValues = 2;
  static constexpr int kWeightOffset = 0;

  TB_INLINE static Sum add(Sum sum, Ints w, Ints x) { return Isa::dot_words(sum, w, x); }

  TB_INLINE static Ints extend(Ints runs, int step) {
    const auto words = as<typename Isa::Words>(runs);
    return as<Ints>(as<typename Isa::Shorts>(step == 0 ? words << 8 : words) >> 8);
  }

  static void prepare(const void* x, DType /*dtype*/, int count, uint8_t* out) {
    for (int i = 0; i < count; i += Isa::kBytes) {
      const auto runs = load_up_to<Ints>(static_cast<const int8_t*>(x) + i, count - i);
      store(out + 2 * i, Isa::zip_low(extend(runs, 0), extend(runs, 1)));
      store(out + 2 * i + Isa::kBytes, Isa::zip_high(extend(runs, 0), extend(runs, 1)));
    }
  }
};

/// Two bf16 values, summed in fp32.
template <class InstructionSet>
struct Bf16Dot {
  using Isa = InstructionSet;
  using Ints = typename Isa::Ints;
  using Sum = typename Isa::Floats;
  static constexpr int kStepValues = 2;
  static constexpr int kWeightOffset = 0;

  TB_INLINE static Sum add(Sum sum, Ints w, Ints x) { return Isa::dot_bf16(sum, w, x); }

  static void prepare(const void* x, DType /*dtype*/, int count, uint8_t* out) {
    copy_values<uint16_t>(x, count, out);
  }
};

/// One fp32 value.
template <class InstructionSet>
struct Fp32Dot {
  using Isa = InstructionSet;
  using Ints = typename Isa::Ints;
  using Sum = typename Isa::Floats;
  static constexpr int kStepValues = 1;
  static constexpr int kWeightOffset = 0;

  TB_INLINE static Sum add(Sum sum, Ints w, Ints x) {
    return Isa::fma(as<Sum>(w), as<Sum>(x), sum);
  }

  static void prepare(const void* x, DType dtype, int count, uint8_t* out) {
    auto* floats = reinterpret_cast<float*>(out);
    visit_float(dtype, [&]<class T>(T) { widen<Isa, T>(x, count, floats); });
    for (int i = count; i % kRunBytes != 0; ++i) floats[i] = 0.0F;
  }
};

}  // namespace tightbit::cpu
