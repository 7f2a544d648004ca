// Tiles in shared memory, and the part of them that each lane holds.
#pragma once

#include "backend/matmul.h"

#include "cuda/ptx/memory.cuh"
#include "cuda/runtime.h"

namespace tightbit::cuda {

using ptx::SharedAddress;

/// One MMA consumes this many bytes of each row.
inline constexpr int kStepBytes = 32;
/// The rows of a tile are this long, which makes four steps.
inline constexpr int kRowBytes = 128;
inline constexpr int kSteps = kRowBytes / kStepBytes;
/// The rows of the first operand that one warp holds.
inline constexpr int kWarpRows = 16;

/// The offset of a 16-byte piece of a tile. Pieces are permuted by their row, as TMA
/// and `wgmma` do it, so that one piece from each of eight rows covers all the banks.
template <int RowBytes = kRowBytes>
TB_HD constexpr uint32_t swizzled(uint32_t row, uint32_t piece) {
  constexpr uint32_t kPieces = RowBytes / 16;
  return row * RowBytes + (piece ^ (row * RowBytes / 128 % kPieces)) * 16;
}

TB_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

/// Where acc[i] lies, within a warp's rows, for both `mma` and `wgmma`.
TB_DEVICE int accumulator_row(int i, int lane = lane_index()) { return lane / 4 + i / 2 % 2 * 8; }
TB_DEVICE int accumulator_column(int i, int lane = lane_index()) {
  return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

}  // namespace tightbit::cuda
