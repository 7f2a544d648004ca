// Codes to floats.
#include "cuda/convert/codec.cuh"
#include "cuda/convert/decode_pair.cuh"
#include "cuda/kernels.h"
#include "reference/elements.h"

namespace tightbit::cuda {
namespace {

struct Params {
  Dequantize job;
  Walk walk;
  /// Whether every chunk is whole and aligned, on both sides.
  bool aligned;
};

template <class F>
TB_DEVICE void decode(const CodeChunk& codes, float (&values)[kChunk]) {
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    if constexpr (F::kCodeBits == 8) {
      const float2 pair = ptx::widen_pair<Float16>(
          decode_pair<F, Float16>(codes.words[i / 2] >> (i % 2 * 16), kInt8Origin));
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    } else if constexpr (std::is_same_v<F, Nf4>) {
      values[i] = F::decode(codes.words[0] >> (4 * i));
      values[i + kChunk / 2] = F::decode(codes.words[0] >> (4 * i + 16));
    } else {
      const float2 pair =
          ptx::widen_pair<BFloat16>(decode_nibbles<F, BFloat16>(codes.words[0] >> (4 * i)));
      values[i] = pair.x;
      values[i + kChunk / 2] = pair.y;
    }
  }
}

template <class F>
TB_DEVICE float widen_scale(uint32_t bits, ScaleCoding coding) {
  if constexpr (F::kScaleCoding == ScaleCoding::float32) {
    return float_of(bits);
  } else {
    const bool is_other =
        F::kScaleCoding == ScaleCoding::bfloat16 && coding == ScaleCoding::float16;
    return (is_other ? widen_scales<ScaleCoding::float16>(bits, 0)
                     : widen_scales<F::kScaleCoding>(bits, 0))
        .x;
  }
}

/// `scaled_value` for each, which needs no saturation if the largest code would need none.
template <class F, class Float>
TB_DEVICE void apply(const Scaling& scaling, float global_scale, float (&values)[kChunk]) {
  const float zero_point = F::kIsInteger ? static_cast<float>(scaling.zero_point) : 0.0F;
  const float farthest = F::kQMax + (F::kIsInteger ? 1.0F + fabsf(zero_point) : 0.0F);
  if (fabsf(farthest * scaling.scale * global_scale) <= Float::kMax) {
#pragma unroll
    for (float& value : values) value = (value - zero_point) * scaling.scale * global_scale;
  } else {
#pragma unroll
    for (float& value : values) value = scaled_value(value, scaling, global_scale, Float::kMax);
  }
}

template <class F, class Float>
__global__ void __launch_bounds__(Walk::kThreads)
    dequantize_chunks(const __grid_constant__ Params p) {
  using Floats = FloatChunk<Float>;
  constexpr int kChunks = Walk::kChunksPerThread;
  const Dequantize& job = p.job;
  const Position start = p.walk.start(blockIdx.x);
  const auto is_inside = [&](int i) {
    return p.walk.chunk(start, i).column < job.out.shape.columns;
  };
  ptx::wait_and_launch_dependents();
  if (!is_inside(0)) return;

  CodeChunk chunks[kChunks] = {};
  if (p.aligned) {
    const uint8_t* row = element<uint8_t>(job.codes, {start.batch, start.row, 0});
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (is_inside(i))
        chunks[i] = load_whole_codes(row, F::kCodeBits, p.walk.chunk(start, i).column);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      chunks[i] = load_codes(F::kCodeBits, job.codes, p.walk.chunk(start, i));
  }

  // As they are stored: converting one would wait for it before the next load starts.
  using Scale = std::conditional_t<
      F::kScaleCoding == ScaleCoding::float32, uint32_t,
      std::conditional_t<(F::kScaleCoding < ScaleCoding::e4m3), uint16_t, uint8_t>>;
  using ZeroPoint = std::conditional_t<F::kCodeBits == 4, uint8_t, int32_t>;
  constexpr int32_t kOrigin = F::kCodeBits == 4 ? kNibbleOrigin : 0;
  const Position first_block{start.batch, job.scale.block_row(start.row), 0};
  const Scale* scale_row =
      static_cast<const Scale*>(job.scale.data) + job.scale.offset(first_block);
  uint32_t scales[kChunks] = {};
  int32_t zero_points[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    zero_points[i] = kOrigin;
    if (!job.scale.present() || !is_inside(i)) continue;
    const int64_t column = p.walk.chunk(start, i).column;
    const int64_t block = F::kFormat.has_fixed_block
                              ? static_cast<uint64_t>(column) / F::kFormat.default_block.columns
                              : job.scale.block_column(column);
    scales[i] = scale_row[job.scale.column_offset(block)];
    if (F::kIsInteger && job.zero_point.present()) {
      zero_points[i] = static_cast<const ZeroPoint*>(
          job.zero_point.data)[job.zero_point.offset({first_block.batch, first_block.row, block})];
    }
  }
  const float global_scale = job.global_scale.at(start, 1.0F);

  auto* row = element<typename Floats::Element>(job.out, {start.batch, start.row, 0});
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (!is_inside(i)) return;
    float values[kChunk];
    decode<F>(chunks[i], values);
    const float scale =
        job.scale.present() ? widen_scale<F>(scales[i], job.scale.entries.coding) : 1.0F;
    apply<F, Float>({scale, zero_points[i] - kOrigin}, global_scale, values);
    const Position at = p.walk.chunk(start, i);
    if (p.aligned) {
      *reinterpret_cast<Floats*>(row + at.column) = narrow<Float>(values);
    } else {
      narrow<Float>(values).store(job.out, at);
    }
  }
}

/// For blocks so narrow or so odd that a chunk would need several scales.
template <class Float>
__global__ void __launch_bounds__(Walk::kThreads)
    dequantize_elements(const __grid_constant__ Params p) {
  ptx::wait_and_launch_dependents();
  p.walk.for_each_element(blockIdx.x, [&](const Position& at) {
    visit_format(p.job.format,
                 [&]<class F>(F) { reference::dequantize_element<F, Float>(p.job, at); });
  });
}

}  // namespace

void dequantize(const Dequantize& job, const Queue& queue) {
  if (is_gguf(job.format)) return dequantize_gguf(job, queue);
  const Params params{job, Walk(job.out.shape), has_whole_chunks(job.out, job.codes, job.format)};
  const Grid grid = params.walk.grid();
  // Zero points without scales would have no block to go by, and chunks take INT4's in 16 bits.
  const bool has_odd_tables =
      job.scale.present()
          ? job.format == kFormatId<Int4> && job.scale.entries.coding == ScaleCoding::float32
          : job.zero_point.present();
  visit_float(job.out.dtype, [&]<class Float>(Float) {
    if (!chunks_share_entries(job.scale) || has_odd_tables)
      return launch<dequantize_elements<Float>>(grid, params, queue);
    visit_format(job.format,
                 [&]<class F>(F) { launch<dequantize_chunks<F, Float>>(grid, params, queue); });
  });
}

}  // namespace tightbit::cuda
