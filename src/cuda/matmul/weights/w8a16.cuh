// Scheme::w8a16: rows of 8-bit codes to 16-bit operands.
//
// A lane needs two neighbouring codes out of every eight, so it loads two bytes at a time. That
// costs more loads than a permuted layout would, but one packed weight then serves the 8-bit tensor
// cores too.
#pragma once

#include "cuda/convert/decode_pair.cuh"
#include "cuda/matmul/common/fragments.cuh"
#include "cuda/matmul/weights/stage.h"

namespace tightbit::cuda {

/// The codes for one fragment of the warp's rows, which start at `rows` in a swizzled tile.
template <int RowBytes>
TB_DEVICE void load_byte_pairs(SharedAddress rows, int part, uint32_t (&a)[kSteps][4]) {
  const SharedAddress lane_bytes = rows + lane_index() % 4 * 2;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const SharedAddress piece =
        lane_bytes + swizzled<RowBytes>(accumulator_row(0), part * kSteps + step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[step][i] = ptx::load_shared<uint16_t>(piece + i % 2 * 8 * RowBytes + i / 2 * 8);
    }
  }
}

template <class Half, int StageK>
class W8A16Decoder {
 public:
  W8A16Decoder() = default;
  TB_DEVICE W8A16Decoder(const Matmul& product, const WarpPlace& place)
      : format_(product.w.format), rows_(place.row * StageK) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t channel = min_of<int64_t>(
          place.first_channel + place.row + accumulator_row(2 * half), product.n - 1);
      origins_[half] = int8_origin(product.w.zero_point.at({0, channel, 0}, 0));
    }
  }

  template <class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    visit_format(format_, ByteFormats{}, visitor);
  }

  template <class F>
  TB_DEVICE void decode(F /*variant*/, SharedAddress stage, int part, int /*next_fragment*/,
                        uint32_t (&a)[kSteps][4]) const {
    load_byte_pairs<StageK>(stage + rows_, part, a);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[step][i] = decode_pair<F, Half>(a[step][i], origins_[i % 2]);
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (& /*acc*/)[Count]) const {}

 private:
  int format_;
  int rows_;
  float origins_[2];
};

}  // namespace tightbit::cuda
