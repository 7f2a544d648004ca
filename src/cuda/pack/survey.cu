// Finds each row's unit, and how far below it the scales of its blocks reach. Blocks of zeros do
// not count: whatever becomes of their scale, they stay zeros.
#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kRowsPerBlock = 4;

// The most binades below the unit at which each type is still exact, as the decoders place them.
constexpr int kFp8Reach = 11;
constexpr int kFloat16Reach = 21;
constexpr int kBFloat16Reach = 100;
constexpr int kOutOfReach = 1000;

/// A decoder divides a power of two as large as 2^14 by the unit.
constexpr int kLeastUnitExponent = kFloatBias - 100;
/// An INT4 zero point is subtracted from a nibble that counts from 128, in bfloat16.
constexpr int kLargestZeroPoint = 128 - kNibbleOrigin;

TB_DEVICE int exponent_of(float scale) { return static_cast<int>(E8m0::encode(scale)); }

template <class F>
TB_DEVICE bool is_zero_block(const Dequantize& weight, const Position& first, int32_t zero_point) {
  const int64_t end = min_of(first.column + weight.scale.block_columns, weight.out.shape.columns);
  for (int64_t column = first.column; column < end; ++column) {
    const float code = reference::decode_column<F>(column, [&](int64_t byte) {
      return *element<uint8_t>(weight.codes, {0, first.row, byte});
    });
    if (code != static_cast<float>(zero_point)) return false;
  }
  return true;
}

/// One warp to a row.
__global__ void __launch_bounds__(kRowsPerBlock* kWarpSize)
    survey_rows(const __grid_constant__ Survey job) {
  const Dequantize& weight = job.weight;
  const Shape& shape = weight.out.shape;
  const int64_t block = weight.scale.block_columns;
  Position at{0, int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y, threadIdx.x * block};
  ptx::follow_predecessor();
  if (at.row >= shape.rows) return;

  int highest = kLeastUnitExponent;
  int lowest = kOutOfReach;
  int reach = 0;
  for (; at.column < shape.columns; at.column += kWarpSize * block) {
    const auto [scale, zero_point] = weight.scaling(at);
    if (zero_point > kLargestZeroPoint) reach = kOutOfReach;
    if (!is_finite(scale)) {
      reach = max(reach, is_nan(scale) ? kFloat16Reach : kOutOfReach);
      continue;
    }
    highest = max(highest, exponent_of(scale));
    if (scale == 0.0F || exponent_of(scale) >= lowest) continue;
    if (!visit_format(weight.format,
                      [&]<class F>(F) { return is_zero_block<F>(weight, at, zero_point); })) {
      lowest = exponent_of(scale);
    }
  }
  highest = __reduce_max_sync(kAllLanes, highest);
  reach = __reduce_max_sync(kAllLanes, max(reach, highest - lowest));
  if (threadIdx.x != 0) return;
  job.units[at.row] = E8m0::decode(highest);
  atomicMax(reinterpret_cast<int*>(job.units + shape.rows), reach);
}

}  // namespace

Span survey(const Survey& job, const Queue& queue) {
  const int64_t rows = job.weight.out.shape.rows;
  launch<survey_rows>({ceil_div(rows, kRowsPerBlock), dim3(kWarpSize, kRowsPerBlock)}, job, queue);
  const DeviceScope scope(queue.device.index);
  auto* stream = static_cast<cudaStream_t>(queue.stream);
  int reach = 0;
  check(cudaMemcpyAsync(&reach, job.units + rows, sizeof(reach), cudaMemcpyDeviceToHost, stream),
        "read a weight's span");
  check(cudaStreamSynchronize(stream), "wait for the stream");
  if (reach <= kFp8Reach && job.weight.format == kFormatId<Mxfp4>) return Span::fp8;
  if (reach <= kFloat16Reach) return Span::float16;
  return reach <= kBFloat16Reach ? Span::bfloat16 : Span::float32;
}

}  // namespace tightbit::cuda
