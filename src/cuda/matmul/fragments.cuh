// Tiles in shared memory, and the part of them that each lane holds.
#pragma once

#include "backend/matmul.h"
#include "cuda/decode_pair.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {

using ptx::SharedAddress;

/// One matrix instruction consumes this many bytes of each row.
inline constexpr int kStepBytes = 32;
/// The rows of a tile are this long, which makes four steps.
inline constexpr int kRowBytes = 128;
inline constexpr int kSteps = kRowBytes / kStepBytes;
/// The rows of the first operand that one warp holds.
inline constexpr int kWarpRows = 16;

/// The offset of a 16-byte piece of a tile. Pieces are permuted by their row, as the copy engine
/// and `wgmma` do it, so that one piece from each of eight rows covers all the banks.
template <int RowBytes = kRowBytes>
TB_HD constexpr uint32_t swizzled(uint32_t row, uint32_t piece) {
  constexpr uint32_t kPieces = RowBytes / 16;
  return row * RowBytes + (piece ^ (row * RowBytes / 128 % kPieces)) * 16;
}

TB_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

/// Where sums[i] lies, within a warp's rows, for both `mma` and `wgmma`.
TB_DEVICE int sum_row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
TB_DEVICE int sum_column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

/// Turns a warp's 16 rows of 8-bit weights into the first operand of a 16-bit instruction.
///
/// A lane needs two neighbouring codes out of every eight, so it loads two bytes at a time. That
/// costs more loads than a permuted layout would, but serves packed and plain weights alike.
class WeightDecoder {
 public:
  /// The codes of a row that one call decodes: enough for kSteps instructions.
  static constexpr int kDepth = kRowBytes / 2;

  WeightDecoder() = default;
  TB_DEVICE WeightDecoder(const Matmul& product, int64_t first_channel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t channel = min_of(first_channel + sum_row(2 * half), product.n - 1);
      origins_[half] = int8_origin(product.w.zero_point.at({0, channel, 0}, 0));
    }
  }

  /// `rows` is the warp's first row in a swizzled tile, and `part` counts kDepth codes along it.
  template <class Half, int RowBytes>
  TB_DEVICE void decode(int format, SharedAddress rows, int part, uint32_t (&a)[kSteps][4]) const {
    const SharedAddress lane_bytes = rows + lane_index() % 4 * 2;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const SharedAddress piece = lane_bytes + swizzled<RowBytes>(sum_row(0), part * kSteps + step);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[step][i] = ptx::load_two_bytes(piece + i % 2 * 8 * RowBytes + i / 2 * 8);
    }
    visit_format(format, ByteFormats{}, [&]<class F>(F) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[step][i] = decode_pair<F, Half>(a[step][i], origins_[i % 2]);
      }
    });
  }

 private:
  float origins_[2] = {};
};

}  // namespace tightbit::cuda
