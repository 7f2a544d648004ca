// The fused ops in one pass: the values go from their inputs to their codes in registers.
//
// A CTA takes one row, or a part of one where neither the values nor their scales depend
// on the rest. A quad's block is two strips of 64 columns, the narrowest group that has a scale of
// its own. A small SiLU product gives each quad one strip, to spread over more of the GPU.
#include <stdexcept>

#include "cuda/convert/codec.cuh"
#include "cuda/fused/fused.h"
#include "cuda/fused/rows.cuh"
#include "cuda/matmul/sm90/decode/fused.h"
#include "cuda/ptx/schedule.cuh"

namespace tightbit::cuda {
namespace {

constexpr int kStrips = 2;
constexpr int kStripChunks = kHeldChunks / kStrips;
constexpr int kStripColumns = squares::kBlock / kStrips;
/// A warp holds a group this wide, even with one strip to a quad.
constexpr int kMaxGroup = kWarpSize / kQuad * kStripColumns;
/// The base-2 logarithm of a group that is wider than any row.
constexpr int kWholeRow = 30;
/// Those of a block that takes part of a row.
constexpr int kPartThreads = 128;
/// Up to this many on each SM, more threads finish sooner.
constexpr int64_t kSpreadThreads = 2048;

/// Contiguous rows, one stride apart through all of a batch.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;

  template <class T>
  [[nodiscard]] TB_DEVICE T* at(uint32_t row, int column) const {
    return static_cast<T*>(data) + row * stride + column;
  }
};

struct Params {
  Encoder encoder;
  ByteScaleRule rule;
  InverseRms inverse_rms;
  Rows x;
  Rows other;
  Rows new_residual;
  Rows codes;
  Rows scales;
  const void* weight;
  int64_t group_stride;
  int columns;
  /// CTAs to a row.
  uint32_t parts;
  int group_log2;
  bool has_given_scales;
  bool rounds_sum;
  bool rounds_product;
};

/// The chunks of one thread, whose quad takes `Strips` strips.
template <class Float, int Strips>
class Share {
 public:
  static constexpr int kChunks = Strips * kStripChunks;

  TB_DEVICE Share(const Params& p, uint32_t parts)
      : row_(blockIdx.x / parts),
        column_(first_column((blockIdx.x - row_ * parts) * blockDim.x + threadIdx.x,
                             Strips * kStripColumns)),
        remaining_(p.columns - column_) {
    ptx::settle(first_in<typename FloatChunk<Float>::Element>(p.x));
  }

  [[nodiscard]] TB_DEVICE int column(int i) const { return column_ + i * kChunkStep; }
  [[nodiscard]] TB_DEVICE bool has(int i) const { return i * kChunkStep < remaining_; }

  /// Zeros stand in for the chunks that it lacks.
  [[nodiscard]] TB_DEVICE FloatChunk<Float> load(const Rows& rows, int i) const {
    const auto* first = rows.at<typename FloatChunk<Float>::Element>(row_, column_);
    return has(i) ? *reinterpret_cast<const FloatChunk<Float>*>(first + i * kChunkStep)
                  : FloatChunk<Float>{};
  }
  TB_DEVICE void load(const Rows& rows, FloatChunk<Float> (&chunks)[kChunks]) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = load(rows, i);
  }

  template <class T>
  [[nodiscard]] TB_DEVICE T* first_in(const Rows& rows) const {
    return rows.at<T>(row_, column_);
  }
  template <class T>
  TB_DEVICE void store(T* first, int i, const Chunk<T>& chunk) const {
    if (has(i)) *reinterpret_cast<Chunk<T>*>(first + i * kChunkStep) = chunk;
  }

  [[nodiscard]] TB_DEVICE float* scales(const Params& p) const {
    return p.scales.at<float>(row_, 0);
  }

 private:
  uint32_t row_;
  int column_;
  int remaining_;
};

/// What a thread's values meet next. Operands of 16 bits fit in registers beside the values,
/// so they are loaded at once, and the wait for them is hidden.
template <class Float, int Strips>
class Operands {
 public:
  TB_DEVICE Operands(const Share<Float, Strips>& mine, const Rows& rows)
      : mine_(mine), rows_(rows) {
    if constexpr (kIsEarly) mine.load(rows, chunks_);
  }

  [[nodiscard]] TB_DEVICE FloatChunk<Float> operator[](int i) const {
    return kIsEarly ? chunks_[i] : mine_.load(rows_, i);
  }

 private:
  static constexpr bool kIsEarly = !std::is_same_v<Float, Float32>;

  const Share<Float, Strips>& mine_;
  Rows rows_;
  FloatChunk<Float> chunks_[Strips * kStripChunks];
};

/// The largest magnitude in a group, from that of each thread's `columns` of it.
TB_DEVICE float merge_group(int group_log2, int columns, float magnitude) {
  if (group_log2 == kWholeRow) return largest_in_block(magnitude);
  uint32_t largest = bits_of(magnitude);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= kQuad && distance * columns >= 1 << group_log2) break;
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  return float_of(largest);
}

/// Chooses the scales, unless `given` is the one, and writes them and the codes.
template <class Float, int Strips>
TB_DEVICE void finish(const Params& p, const Share<Float, Strips>& mine,
                      const Values (&held)[Strips * kStripChunks], float given) {
  constexpr int kChunks = Strips * kStripChunks;
  FloatChunk<Float32> chunks[kChunks];
  float of_strip[Strips] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    chunks[i] = narrow<Float32>(held[i]);
#pragma unroll
    for (const float value : held[i]) {
      of_strip[i / kStripChunks] = ptx::max_magnitude(of_strip[i / kStripChunks], value);
    }
  }

  uint8_t* const codes = mine.template first_in<uint8_t>(p.codes);
  // Encodes all the chunks as one group, and stores those from `first` up to `end`.
  const auto encode_group = [&](int first, int end, float largest) {
    float scale = Encode::divisor(given, 1.0F);
    if (!p.has_given_scales) {
      largest = merge_group(p.group_log2, kChunks * kChunk, largest);
      scale = p.rule.scale_for(largest);
      const int group = mine.column(first) >> p.group_log2;
      if (group << p.group_log2 == mine.column(first) && mine.has(first)) {
        mine.scales(p)[group * p.group_stride] = scale;
      }
    }
    if (!mine.has(first)) return;
    p.encoder.encode<Float32>(ByteFormats{}, chunks, {scale, 0}, largest,
                              [&](int i, const CodeChunk& chunk) {
                                if (i >= first && i < end) mine.store(codes, i, chunk);
                              });
  };
  if (Strips == 1 || 1 << p.group_log2 > kStripColumns) {
    encode_group(0, kChunks, ptx::max_magnitude(of_strip[0], of_strip[Strips - 1]));
  } else {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      encode_group(strip * kStripChunks, (strip + 1) * kStripChunks, of_strip[strip]);
    }
  }
}

template <class Float>
TB_DEVICE void load_values(const Params& p, const Share<Float, kStrips>& mine,
                           Values (&held)[kHeldChunks]) {
  FloatChunk<Float> x[kHeldChunks];
  mine.load(p.x, x);
  ptx::issue_loads(p.columns);
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) widen<Float>(x[i], held[i]);
}

/// Also stores the new residual.
template <class Float>
TB_DEVICE void load_sums(const Params& p, const Share<Float, kStrips>& mine,
                         Values (&held)[kHeldChunks]) {
  const Operands residuals(mine, p.other);
  load_values(p, mine, held);
  auto* new_residual = mine.template first_in<typename FloatChunk<Float>::Element>(p.new_residual);
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) {
    mine.store(new_residual, i, add_residual<Float>(held[i], residuals[i], p.rounds_sum));
  }
}

template <class Float, bool AddsResidual>
__global__ void __launch_bounds__(kMaxRowThreads) norm_to_codes(const __grid_constant__ Params p) {
  __shared__ float of_warp[2][kWarpSize];
  const Share<Float, kStrips> mine(p, 1);
  ptx::wait_and_launch_dependents();

  Values held[kHeldChunks];
  // With a residual there are no registers for the weights until it has been added.
  if constexpr (AddsResidual) load_sums(p, mine, held);
  const Operands weights(mine, {const_cast<void*>(p.weight)});
  const float given = p.has_given_scales ? *mine.scales(p) : 1.0F;
  if constexpr (!AddsResidual) load_values(p, mine, held);

  const float factor = p.inverse_rms.factor(
      [&](float shrink) { return sum_squares(held, shrink, of_warp[shrink == 1.0F ? 0 : 1]); });
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) {
    multiply(held[i], factor);
    multiply<Float>(held[i], weights[i], p.rounds_product);
  }
  finish(p, mine, held, given);
}

template <class Float, int Strips>
__global__ void __launch_bounds__(kMaxRowThreads) silu_to_codes(const __grid_constant__ Params p) {
  constexpr int kChunks = Strips * kStripChunks;
  const Share<Float, Strips> mine(p, p.parts);
  ptx::wait_and_launch_dependents();

  FloatChunk<Float> gates[kChunks];
  mine.load(p.x, gates);
  const Operands ups(mine, p.other);
  const float given = p.has_given_scales ? *mine.scales(p) : 1.0F;
  ptx::issue_loads(p.columns);

  Values held[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    apply_silu<Float>(gates[i], held[i]);
    multiply<Float>(held[i], ups[i], p.rounds_product);
  }
  finish(p, mine, held, given);
}

/// Nothing, if no one stride walks through the rows of `shape`.
std::optional<Rows> rows_of(const void* data, const Strides& strides, const Shape& shape) {
  const int64_t stride = shape.rows == 1 ? strides.batch : strides.row;
  if (shape.batch > 1 && strides.batch != stride * shape.rows) return std::nullopt;
  return Rows{const_cast<void*>(data), stride};
}

struct Plan {
  Params params;
  Grid grid;
  int strips;
};

/// Nothing, for a job that these kernels cannot do.
std::optional<Plan> plan_for(const FusedQuantize& job, const Target& target) {
  const FusedOp& values = job.values;
  const Encode& encode = job.quantize.encode;
  const Shape& shape = values.x.shape;
  const bool is_norm = values.kind == FusedOp::Kind::rms_norm;
  const int64_t group = job.quantize.block.columns;
  const bool has_row_scales = !job.has_given_scales && group == shape.columns;
  const bool has_groups = !job.has_given_scales && !has_row_scales;
  const bool needs_whole_row = is_norm || has_row_scales;

  bool fits = job.rows_stand_alone() && !encode.zero_point.present() &&
              !encode.global_scale.present() && job.quantize.policy.rule != ScaleRule::mse &&
              shape.columns % kChunk == 0 &&
              shape.columns <= (needs_whole_row ? squares::kSegment : 1 << (kWholeRow - 1));
  if (job.has_given_scales) fits &= !encode.scale.varies_along_rows();
  if (has_groups) {
    fits &= group >= kStripColumns && group <= kMaxGroup &&
            std::has_single_bit(static_cast<uint64_t>(group));
  }
  const auto take = [&](const View& view) {
    const std::optional<Rows> rows = rows_of(view.data, view.strides, view.shape);
    const int alignment = min_of<int>(kChunk * size_of(view.dtype), sizeof(uint4));
    fits &= view.data == nullptr || (rows && has_aligned_rows(view, alignment));
    return rows.value_or(Rows{});
  };
  const std::optional<Rows> scales = rows_of(encode.scale.data, encode.scale.strides, shape);

  const int64_t rows = shape.batch * shape.rows;
  const int64_t spread = threads_for_row(shape.columns, kStripColumns);
  const bool spreads = !is_norm && rows * spread <= target.processors * kSpreadThreads &&
                       (!needs_whole_row || spread <= kMaxRowThreads);
  const int strips = spreads ? 1 : kStrips;
  const int64_t row_threads = threads_for_row(shape.columns, strips * kStripColumns);
  const int64_t parts = needs_whole_row ? 1 : ceil_div(row_threads, kPartThreads);
  const auto threads = static_cast<unsigned>(round_up(ceil_div(row_threads, parts), kWarpSize));

  const Params params{
      .encoder = Encoder(encode.format, target),
      .rule = ByteScaleRule(encode.format, job.quantize.policy),
      .inverse_rms = values.inverse_rms,
      .x = take(values.x),
      .other = take(values.other),
      .new_residual = take(values.new_residual),
      .codes = take(encode.codes),
      .scales = scales.value_or(Rows{}),
      .weight = take(values.weight).data,
      .group_stride = encode.scale.strides.column,
      .columns = static_cast<int>(shape.columns),
      .parts = static_cast<uint32_t>(parts),
      .group_log2 = has_groups ? std::countr_zero(static_cast<uint64_t>(group)) : kWholeRow,
      .has_given_scales = job.has_given_scales,
      .rounds_sum = values.rounds_sum,
      .rounds_product = values.rounds_product};
  if (!fits || !scales || rows * parts > kMaxBlocks) return std::nullopt;
  return Plan{params, {rows * parts, threads}, strips};
}

class CudaFusedOps final : public FusedOps {
 public:
  [[nodiscard]] std::optional<int64_t> scratch_bytes(const FusedQuantize& job,
                                                     const Target& target) const override {
    return plan_for(job, target) ? std::optional<int64_t>(0) : std::nullopt;
  }

  void write_codes(const FusedQuantize& job, std::byte* /*scratch*/,
                   const Queue& queue) const override {
    const std::optional<Plan> plan = plan_for(job, queue.target);
    if (!plan) throw std::logic_error("tightbit: a fused producer was given a job that it refused");
    visit_float(job.values.x.dtype, [&]<class Float>(Float) {
      const auto& [params, grid, strips] = *plan;
      if (job.values.kind == FusedOp::Kind::silu_mul) {
        if (strips == 1) return launch<silu_to_codes<Float, 1>>(grid, params, queue);
        return launch<silu_to_codes<Float, kStrips>>(grid, params, queue);
      }
      if (job.values.adds_residual) return launch<norm_to_codes<Float, true>>(grid, params, queue);
      launch<norm_to_codes<Float, false>>(grid, params, queue);
    });
  }

  void normalize(const Normalize& job, const Queue& queue) const override {
    launch_normalize(job, queue);
  }
  void merge(const MergeAttention& job, const Queue& queue) const override {
    launch_merge(job, queue);
  }
  void rotate(const Rotate& job, const Queue& queue) const override { launch_rotate(job, queue); }

  void write_values(const FusedOp& job, float* values, const Queue& queue) const override {
    write_fused_values(job, values, queue);
  }

  [[nodiscard]] Fusion fusion_of(const FusedProducts& job, const Target& target) const override {
    return decode::fusion_of(job, target);
  }
  void multiply(const FusedProducts& job, const Queue& queue) const override {
    decode::launch_fused(job, queue);
  }
};

}  // namespace

const FusedOps& fused_ops() {
  static const CudaFusedOps instance;
  return instance;
}

}  // namespace tightbit::cuda
