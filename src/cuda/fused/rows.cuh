// What the kernels of the fused ops share.
//
// Four neighbouring threads, a quad, take a block of 128 columns: each has four chunks, 32 columns
// apart. A thread's share of a sum of squares is then one subtree of the order that
// numeric/fused.h gives, and exchanges between lanes and between warps are the levels above.
#pragma once

#include "backend/fused.h"
#include "cuda/convert/floats.cuh"
#include "cuda/ptx/scalar.cuh"

namespace tightbit::cuda {

inline constexpr int kQuad = squares::kLeaves / kChunk;
inline constexpr int kHeldChunks = squares::kLeafValues;
inline constexpr int kChunkStep = squares::kLeaves;
inline constexpr int kMaxRowThreads = squares::kSegment / (kHeldChunks * kChunk);

using Values = float[kChunk];

/// The first column of a thread, where each quad takes `quad_columns`.
TB_DEVICE int first_column(unsigned thread, int quad_columns) {
  return static_cast<int>(thread / kQuad * quad_columns + thread % kQuad * kChunk);
}

/// This thread's chunk `i` of the segment that starts at `segment`.
TB_DEVICE Position chunk_in(Position segment, int i) {
  segment.column += first_column(threadIdx.x, squares::kBlock) + i * kChunkStep;
  return segment;
}

/// Enough whole warps for a row.
inline int64_t threads_for_row(int64_t columns, int quad_columns) {
  return round_up(ceil_div(columns, quad_columns) * kQuad, kWarpSize);
}

struct GpuMath : ScalarMath {
  TB_DEVICE static float least(float a, float b) { return fminf(a, b); }
  TB_DEVICE static float reciprocal(float value) { return ptx::reciprocal_of_normal(value); }
};

template <class Float>
TB_DEVICE void apply_silu(const FloatChunk<Float>& gate, Values& values) {
  widen<Float>(gate, values);
#pragma unroll
  for (float& value : values) value = silu<GpuMath>(value);
}

/// Returns the new residual.
template <class Float>
TB_DEVICE FloatChunk<Float> add_residual(Values& values, const FloatChunk<Float>& residual,
                                         bool rounds) {
  Values others;
  widen<Float>(residual, others);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] += others[i];
  const FloatChunk<Float> stored = narrow<Float>(values);
  if (rounds) widen<Float>(stored, values);
  return stored;
}

TB_DEVICE void multiply(Values& values, float factor) {
#pragma unroll
  for (float& value : values) value *= factor;
}

template <class Float>
TB_DEVICE void multiply(Values& values, const FloatChunk<Float>& factors, bool rounds) {
  if constexpr (!std::is_same_v<Float, Float32>) {
    if (rounds) {
      FloatChunk<Float> products = narrow<Float>(values);
#pragma unroll
      for (int i = 0; i < products.kWords; ++i) {
        products.words[i] = ptx::multiply_pairs<Float>(products.words[i], factors.words[i]);
      }
      return widen<Float>(products, values);
    }
  }
  Values others;
  widen<Float>(factors, others);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= others[i];
}

/// The sum of the squares of all that a warp holds, times `shrink`.
TB_DEVICE float sum_squares_of_warp(const Values (&held)[kHeldChunks], float shrink) {
  Values leaves = {};
#pragma unroll
  for (const Values& values : held) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      leaves[i] = fmaf(values[i] * shrink, values[i] * shrink, leaves[i]);
  }
  float sum = ((leaves[0] + leaves[1]) + (leaves[2] + leaves[3])) +
              ((leaves[4] + leaves[5]) + (leaves[6] + leaves[7]));
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}

/// The same for a CTA. `of_warp` is shared memory that no thread is still reading.
TB_DEVICE float sum_squares(const Values (&held)[kHeldChunks], float shrink,
                            float (&of_warp)[kWarpSize]) {
  float sum = sum_squares_of_warp(held, shrink);
  // Each run of `width` lanes repeats the warps' sums, with zeros up to that power of two.
  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned width = 1U << (kWarpSize - __clz(static_cast<int>(warps) - 1));
  const unsigned warp = threadIdx.x & (width - 1);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = warp < warps ? of_warp[warp] : 0.0F;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= width) break;
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}

/// FusedOps::write_values.
void write_fused_values(const FusedOp& job, float* values, const Queue& queue);
void launch_normalize(const Normalize& job, const Queue& queue);
void launch_merge(const MergeAttention& job, const Queue& queue);
void launch_rotate(const Rotate& job, const Queue& queue);

}  // namespace tightbit::cuda
