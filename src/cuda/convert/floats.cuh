// Chunks of floats: their values, and their range.
#pragma once

#include "cuda/convert/walk.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "formats/scaling.h"

namespace tightbit::cuda {

template <class Float>
using FloatChunk = Chunk<std::conditional_t<std::is_same_v<Float, Float32>, uint32_t, uint16_t>>;

template <class Float>
TB_DEVICE void widen(const FloatChunk<Float>& chunk, float (&values)[kChunk]) {
#pragma unroll
  for (int i = 0; i < chunk.kWords; ++i) {
    if constexpr (std::is_same_v<Float, Float32>) {
      values[i] = float_of(chunk.words[i]);
    } else {
      const float2 pair = ptx::widen_pair<Float>(chunk.words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <class Float>
TB_DEVICE FloatChunk<Float> narrow(const float (&values)[kChunk]) {
  FloatChunk<Float> chunk;
#pragma unroll
  for (int i = 0; i < chunk.kWords; ++i) {
    if constexpr (std::is_same_v<Float, Float32>) {
      chunk.words[i] = bits_of(values[i]);
    } else {
      chunk.words[i] = ptx::narrow_pair<Float>(values[2 * i], values[2 * i + 1]);
    }
  }
  return chunk;
}

/// A running Range, kept in the bits of the input type: for 16-bit floats, two to a word.
template <class Float>
struct Extremes {
  uint32_t lowest = 0;
  uint32_t highest = 0;

  TB_DEVICE void include(uint32_t word) { ptx::extend_range<Float>(lowest, highest, word, word); }
  TB_DEVICE void include(const FloatChunk<Float>& chunk) {
#pragma unroll
    for (const uint32_t word : chunk.words) include(word);
  }

  /// Over each group of `lanes` neighbours, a power of two.
  TB_DEVICE void merge_lanes(int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      ptx::extend_range<Float>(lowest, highest, __shfl_xor_sync(kAllLanes, lowest, distance),
                               __shfl_xor_sync(kAllLanes, highest, distance));
    }
  }

  /// Over the whole CTA.
  TB_DEVICE void merge_block() {
    __shared__ uint2 of_warp[kWarpSize];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    const unsigned lane = thread % kWarpSize;
    merge_lanes(kWarpSize);
    if (lane == 0) of_warp[thread / kWarpSize] = {lowest, highest};
    __syncthreads();
    if (lane < blockDim.x * blockDim.y / kWarpSize) {
      lowest = of_warp[lane].x;
      highest = of_warp[lane].y;
    }
    merge_lanes(kWarpSize);
  }

  /// Over the threads with one threadIdx.y: a power of two up to a warp, or else the whole block.
  TB_DEVICE void merge_team() {
    if (blockDim.x > kWarpSize) return merge_block();
    merge_lanes(blockDim.x);
  }

  [[nodiscard]] TB_DEVICE Range range() const {
    if constexpr (std::is_same_v<Float, Float32>) {
      return {float_of(lowest), float_of(highest)};
    } else {
      uint32_t low = lowest;
      uint32_t high = highest;
      ptx::extend_range<Float>(low, high, lowest >> 16, highest >> 16);
      return {ptx::widen_pair<Float>(low).x, ptx::widen_pair<Float>(high).x};
    }
  }
};

/// The largest magnitude in some chunks. It is NaN if any of them is.
template <class Float, int Count>
TB_DEVICE float largest_magnitude(const FloatChunk<Float> (&chunks)[Count]) {
  constexpr uint32_t kMagnitudes = std::is_same_v<Float, Float32> ? 0x7FFFFFFFU : 0x7FFF7FFFU;
  Extremes<Float> extremes;
#pragma unroll
  for (const FloatChunk<Float>& chunk : chunks) {
#pragma unroll
    for (const uint32_t word : chunk.words) extremes.include(word & kMagnitudes);
  }
  return extremes.range().highest;
}

/// The largest of the threads' magnitudes, in a block of one dimension. The bits of magnitudes, NaN
/// among them, are in the order of their values, so one instruction does the work of `merge_lanes`.
/// `of_warp` is shared memory for a word from each warp.
TB_DEVICE float largest_in_block(float magnitude, uint32_t* of_warp) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const uint32_t largest = __reduce_max_sync(kAllLanes, bits_of(magnitude));
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  return float_of(__reduce_max_sync(kAllLanes, lane < blockDim.x / kWarpSize ? of_warp[lane] : 0U));
}

TB_DEVICE float largest_in_block(float magnitude) {
  __shared__ uint32_t of_warp[kWarpSize];
  return largest_in_block(magnitude, of_warp);
}

}  // namespace tightbit::cuda
