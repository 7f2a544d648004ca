#include "cpu/matmul/limbs.h"

#include <cstring>

namespace tightbit::cpu {

LimbToken::LimbToken(const Matmul& floats, Arena& arena)
    : floats_(floats),
      count_(ceil_div(floats.k, kLimbColumns)),
      chunks_(arena.take<LimbChunk>(count_)),
      codes_(arena.take<uint8_t>(kLimbs * count_ * kLimbColumns)),
      scales_(arena.take<float>(kLimbs * count_)),
      limbs_(floats) {
  limbs_.m = kLimbs;
  limbs_.x = {
      .format = kFormatId<Int8>,
      .dtype = DType::int8,
      .data = codes_,
      .stride = count_ * kLimbColumns,
      .block_scale = {View::matrix(scales_, DType::float32, kLimbs, count_), {1, kLimbColumns}}};
}

int64_t LimbToken::fill(const Kernels& kernels) const {
  const Operand& x = floats_.x;
  int64_t outliers = 0;
  for (int64_t index = 0; index < count_; ++index) {
    const int64_t first = index * kLimbColumns;
    LimbChunk& chunk = chunks_[index];
    kernels.of(x.dtype).to_limbs(x.data + first * size_of(x.dtype),
                                 static_cast<int>(min_of<int64_t>(kLimbColumns, floats_.k - first)),
                                 chunk);
    for (int limb = 0; limb < kLimbs; ++limb) {
      std::memcpy(codes_ + limb * limbs_.x.stride + first, chunk.limbs[limb], kLimbColumns);
      scales_[limb * count_ + index] = limb == 0 ? chunk.quantum * kLimbBase : chunk.quantum;
    }
    outliers += chunk.outlier_count;
  }
  return outliers;
}

}  // namespace tightbit::cpu
