#include "cpu/matmul/split.h"

#include <cstring>

namespace tightbit::cpu {

SplitToken::SplitToken(const Matmul& floats, Arena& arena)
    : floats_(floats),
      count_(ceil_div(floats.k, kSplitColumns)),
      chunks_(arena.take<SplitChunk>(count_)),
      codes_(arena.take<uint8_t>(kDigits * count_ * kSplitColumns)),
      scales_(arena.take<float>(kDigits * count_)),
      digits_(floats) {
  digits_.m = kDigits;
  digits_.x = {
      .format = kFormatId<Int8>,
      .dtype = DType::int8,
      .data = codes_,
      .stride = count_ * kSplitColumns,
      .block_scale = {View::matrix(scales_, DType::float32, kDigits, count_), {1, kSplitColumns}}};
}

int64_t SplitToken::fill(const Kernels& kernels) const {
  const Operand& x = floats_.x;
  int64_t strays = 0;
  for (int64_t index = 0; index < count_; ++index) {
    const int64_t first = index * kSplitColumns;
    SplitChunk& chunk = chunks_[index];
    kernels.of(x.dtype).split(x.data + first * size_of(x.dtype),
                              static_cast<int>(min_of<int64_t>(kSplitColumns, floats_.k - first)),
                              chunk);
    for (int digit = 0; digit < kDigits; ++digit) {
      std::memcpy(codes_ + digit * digits_.x.stride + first, chunk.digits[digit], kSplitColumns);
      scales_[digit * count_ + index] = digit == 0 ? chunk.unit * kDigitBase : chunk.unit;
    }
    strays += chunk.stray_count;
  }
  return strays;
}

}  // namespace tightbit::cpu
