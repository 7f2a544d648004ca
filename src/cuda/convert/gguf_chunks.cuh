// Eight neighbouring values of a row of GGUF blocks, in the standard layout.
#pragma once

#include <numeric>

#include "cuda/convert/decode_pair.cuh"
#include "cuda/convert/walk.cuh"

namespace tightbit::cuda {

/// How a piece of a format's codes runs through a chunk.
enum class Run : uint8_t { absent, along_bytes, along_bits, irregular };

template <class F>
constexpr Run run_of(gguf::Bits gguf::Field::* piece) {
  bool along_bytes = true;
  bool along_bits = true;
  for (int i = 0; i < F::kValues; ++i) {
    const gguf::Bits first = F::code(i / kChunk * kChunk).*piece;
    const gguf::Bits bits = F::code(i).*piece;
    if (bits.count == 0) return Run::absent;
    along_bytes &= bits.byte == first.byte + i % kChunk && bits.shift == first.shift;
    along_bits &= bits.byte == first.byte && bits.shift == i % kChunk;
  }
  return along_bytes ? Run::along_bytes : along_bits ? Run::along_bits : Run::irregular;
}

/// The widest load that every run of bytes allows, in an aligned row.
template <class F>
inline constexpr int kBlockAlignment = [] {
  int64_t bytes = std::gcd(kChunk, F::kBytes);
  for (int i = 0; i < F::kValues; i += kChunk) {
    bytes = std::gcd(bytes, F::code(i).low.byte);
    if (run_of<F>(&gguf::Field::high) == Run::along_bytes)
      bytes = std::gcd(bytes, F::code(i).high.byte);
  }
  return static_cast<int>(bytes);
}();

/// `Aligned` says that the row is contiguous, and starts at a multiple of kBlockAlignment.
template <class F, bool Aligned>
class GgufChunk {
 public:
  GgufChunk() = default;
  TB_DEVICE GgufChunk(const uint8_t* row, int64_t stride, uint64_t column) {
    if constexpr (Aligned) stride = 1;
    const gguf::StridedBytes<const uint8_t> block{row + column / F::kValues * F::kBytes * stride,
                                                  stride};
    const int i = column % F::kValues;
    if constexpr (kLow == Run::along_bytes && kHigh != Run::irregular) {
      const gguf::Field field = F::code(i);
      codes_ = load<kLow>(block, field.low);
      const uint2 high = load<kHigh>(block, field.high);
      codes_ = {codes_.x | high.x << field.low.count, codes_.y | high.y << field.low.count};
    } else {
      codes_ = {};
#pragma unroll
      for (int j = 0; j < kChunk; ++j)
        (j < 4 ? codes_.x : codes_.y) |= gguf::read(block, F::code(i + j)) << (j % 4 * 8);
    }
    const float2 floats =
        ptx::widen_pair<Float16>(gguf::read(block, F::scale()) | gguf::read(block, F::min()) << 16);
    line_ = gguf::line_of<F>(floats.x, floats.y, gguf::read(block, F::sub_scale(i / F::kGroup)),
                             gguf::read(block, F::sub_min(i / F::kGroup)));
  }

  /// No value's magnitude is larger.
  [[nodiscard]] TB_DEVICE float bound() const { return gguf::bound_of<F>(line_); }

  TB_DEVICE void decode(float (&values)[kChunk]) const {
    constexpr float kCounter = 0x1p23F;
    constexpr uint32_t kAllBytes = 0x01010101U;
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      uint32_t bytes = word == 0 ? codes_.x : codes_.y;
      float lowest = -128.0F;
      if constexpr (F::Code::kIsUniform) {
        bytes ^= F::Code::kFlip * kAllBytes;
        lowest = F::Code::kMin;
      } else {
        bytes = look_up_levels<typename F::Code>(__byte_perm(bytes | bytes >> 4, 0, 0x20)) ^
                0x80 * kAllBytes;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float counted = float_of(__byte_perm(bytes, bits_of(kCounter), 0x7650 + i));
        // The product is exact, so fusing changes nothing.
        values[4 * word + i] = fmaf(line_.step, counted - (kCounter - lowest), line_.offset);
      }
    }
  }

 private:
  static constexpr Run kLow = run_of<F>(&gguf::Field::low);
  static constexpr Run kHigh = run_of<F>(&gguf::Field::high);
  static constexpr int kLoadBytes = Aligned ? kBlockAlignment<F> : 1;

  /// A piece of each code, a byte to each.
  template <Run How>
  TB_DEVICE static uint2 load(const gguf::StridedBytes<const uint8_t>& block,
                              const gguf::Bits& first) {
    constexpr uint32_t kAllBytes = 0x01010101U;
    if constexpr (How == Run::along_bits) {
      constexpr uint32_t kSpread = 1U | 1U << 7 | 1U << 14 | 1U << 21;
      const uint32_t bits = block[first.byte];
      return {(bits & 0xF) * kSpread & kAllBytes, (bits >> 4) * kSpread & kAllBytes};
    } else if constexpr (How == Run::along_bytes) {
      using Piece = std::conditional_t<kLoadBytes >= 4,
                                       std::conditional_t<kLoadBytes == 8, uint64_t, uint32_t>,
                                       std::conditional_t<kLoadBytes == 2, uint16_t, uint8_t>>;
      uint64_t bytes = 0;
#pragma unroll
      for (int i = 0; i < kChunk; i += kLoadBytes)
        bytes |= uint64_t{*reinterpret_cast<const Piece*>(&block[first.byte + i])} << (8 * i);
      const uint32_t mask = first.mask() * kAllBytes;
      return {static_cast<uint32_t>(bytes) >> first.shift & mask,
              static_cast<uint32_t>(bytes >> 32) >> first.shift & mask};
    } else {
      return {};
    }
  }

  uint2 codes_;
  gguf::Line line_;
};

}  // namespace tightbit::cuda
