// Where a number lies among the bytes of a block. Reading, writing and repacking all derive from
// it.
#pragma once

#include "base/bits.h"

namespace tightbit::gguf {

/// Neighbouring bits of one byte.
struct Bits {
  int64_t byte = 0;
  int shift = 0;
  int count = 0;

  [[nodiscard]] TB_HD constexpr uint32_t mask() const { return (1U << count) - 1; }
};

/// An unsigned number in one or two pieces.
struct Field {
  Bits low;
  Bits high;

  [[nodiscard]] TB_HD constexpr Field moved(int64_t bytes) const {
    return {{low.byte + bytes, low.shift, low.count}, {high.byte + bytes, high.shift, high.count}};
  }
};

TB_HD constexpr Bits whole_byte(int64_t byte) { return {byte, 0, 8}; }
/// `which` is 0 for the low one.
TB_HD constexpr Bits nibble(int64_t byte, int which) { return {byte, 4 * which, 4}; }
TB_HD constexpr Bits two_bits(int64_t byte, int which) { return {byte, 2 * which, 2}; }
TB_HD constexpr Bits one_bit(int64_t byte, int which) { return {byte, which, 1}; }
TB_HD constexpr Field float16_at(int64_t byte) { return {whole_byte(byte), whole_byte(byte + 1)}; }

/// Stands in for a pointer, in a row whose bytes are not neighbours.
template <class Byte>
struct StridedBytes {
  Byte* first;
  int64_t stride;

  TB_HD Byte& operator[](int64_t index) const { return first[index * stride]; }
};

template <class Bytes>
TB_HD constexpr uint32_t read(const Bytes& bytes, const Field& field) {
  const auto piece = [&](const Bits& bits) TB_INLINE_LAMBDA {
    return bits.count == 0 ? 0U : uint32_t{bytes[bits.byte]} >> bits.shift & bits.mask();
  };
  return piece(field.low) | piece(field.high) << field.low.count;
}

/// Leaves all other bits as they are.
template <class Bytes>
TB_HD constexpr void write(Bytes&& bytes, const Field& field, uint32_t number) {
  const auto piece = [&](const Bits& bits, uint32_t value) {
    if (bits.count == 0) return;
    uint8_t& byte = bytes[bits.byte];
    const uint32_t others = bits.count == 8 ? 0 : byte & ~(bits.mask() << bits.shift);
    byte = static_cast<uint8_t>(others | (value & bits.mask()) << bits.shift);
  };
  piece(field.low, number);
  piece(field.high, number >> field.low.count);
}

}  // namespace tightbit::gguf
