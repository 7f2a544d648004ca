// Range analysis, for `pack`. It finds each row's normalizer, the power of two at or below its
// largest scale, and the exponent range of its scales below that. The widest range gives the
// weight's SafeType. Blocks of zeros do not count: whatever becomes of their scale, they stay
// zeros.
#include "cuda/kernels.h"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

constexpr int kRowsPerBlock = 4;

// The most binades below the normalizer at which each type is still exact, as the decoders place
// them.
constexpr int kNvfp4Fp8Range = 10;
constexpr int kFp8Range = 11;
constexpr int kFloat16Range = 21;
constexpr int kBFloat16Range = 100;
constexpr int kOutOfRange = 1000;

/// A decoder divides a power of two as large as 2^14 by the normalizer.
constexpr int kLeastNormalizerExponent = kFloatBias - 100;
/// The decoders keep a code less its zero point in range up to this one. A byte can hold larger.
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

/// The exponents of the scales that one lane has seen.
struct Exponents {
  int highest = kLeastNormalizerExponent;
  int lowest = kOutOfRange;
  int range = 0;

  /// `is_zero()` says whether the block is all zeros.
  template <class IsZero>
  TB_DEVICE void include(float scale, const IsZero& is_zero) {
    if (!is_finite(scale)) {
      range = max(range, is_nan(scale) ? kFloat16Range : kOutOfRange);
      return;
    }
    const int exponent = exponent_of(scale);
    highest = max(highest, exponent);
    if (scale != 0.0F && exponent < lowest && !is_zero()) lowest = exponent;
  }
};

TB_DEVICE void analyze_tables(const Dequantize& weight, int64_t row, Exponents& seen) {
  const int64_t block = weight.scale.block_columns;
  for (Position at{0, row, threadIdx.x * block}; at.column < weight.out.shape.columns;
       at.column += kWarpSize * block) {
    const Scaling scaling = weight.scaling(at);
    if (scaling.zero_point > kLargestZeroPoint) seen.range = kOutOfRange;
    const auto is_zero = [&] {
      return visit_format(weight.format, [&]<class F>(F) {
        return is_zero_block<F>(weight, at, scaling.zero_point);
      });
    };
    seen.include(scaling.scale, is_zero);
    // The way to E4M3 takes an NVFP4 scale's byte for that of a positive, normal number.
    if (weight.format == kFormatId<Nvfp4> &&
        (signbit(scaling.scale) || (bits_of(scaling.scale) < E4m3::kMinNormalBits && !is_zero()))) {
      seen.range = max(seen.range, kFloat16Range);
    }
  }
}

/// A group of a GGUF block counts as having the scale under which its codes would reach 256.
TB_DEVICE void analyze_groups(const Dequantize& weight, int64_t row, Exponents& seen) {
  const gguf::StridedBytes<const uint8_t> bytes{element<uint8_t>(weight.codes, {0, row, 0}),
                                                weight.codes.strides.column};
  visit_gguf(weight.format, [&]<class F>(F) {
#pragma unroll 1
    for (int64_t group = threadIdx.x; group < weight.out.shape.columns / F::kGroup;
         group += kWarpSize) {
      seen.include(gguf::bound_of<F>(gguf::line_at<F>(bytes, group)) * 0x1p-8F,
                   [] { return false; });
    }
  });
}

/// One warp to a row.
__global__ void __launch_bounds__(kRowsPerBlock* kWarpSize)
    analyze_rows(const __grid_constant__ RangeAnalysis job) {
  const int64_t rows = job.weight.out.shape.rows;
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y;
  ptx::wait_and_launch_dependents();
  if (row >= rows) return;

  Exponents seen;
  if (is_gguf(job.weight.format)) {
    analyze_groups(job.weight, row, seen);
  } else {
    analyze_tables(job.weight, row, seen);
  }
  const int highest = __reduce_max_sync(kAllLanes, seen.highest);
  const int range = __reduce_max_sync(kAllLanes, max(seen.range, highest - seen.lowest));
  if (threadIdx.x != 0) return;
  job.normalizers[row] = E8m0::decode(highest);
  atomicMax(reinterpret_cast<int*>(job.normalizers + rows), range);
}

}  // namespace

SafeType analyze_range(const RangeAnalysis& job, const Queue& queue) {
  const int64_t rows = job.weight.out.shape.rows;
  launch<analyze_rows>({ceil_div(rows, kRowsPerBlock), dim3(kWarpSize, kRowsPerBlock)}, job, queue);
  const DeviceScope scope(queue.device.index);
  auto* stream = static_cast<cudaStream_t>(queue.stream);
  int range = 0;
  check(cudaMemcpyAsync(&range, job.normalizers + rows, sizeof(range), cudaMemcpyDeviceToHost,
                        stream),
        "read a weight's span");
  check(cudaStreamSynchronize(stream), "wait for the stream");
  if (range <= kFp8Range && job.weight.format == kFormatId<Mxfp4>) return SafeType::fp8;
  if (range <= kNvfp4Fp8Range && job.weight.format == kFormatId<Nvfp4>) return SafeType::fp8;
  if (range <= kFloat16Range) return SafeType::float16;
  return range <= kBFloat16Range ? SafeType::bfloat16 : SafeType::float32;
}

}  // namespace tightbit::cuda
