// The fused ops. Each thread makes a few rows of floats, and quantizes them from its cache.
#include "base/parallel.h"
#include "cpu/backend.h"
#include "cpu/isa/targets.h"
#include "reference/kernels.h"

namespace tightbit::cpu {
namespace {

/// The floats of a band of short rows. They stay in the first-level cache.
constexpr int64_t kBandValues = 4096;

auto row_kernel(const FusedOp& job, const Target& target) {
  const bool is_contiguous = has_contiguous_rows(job.x) && has_contiguous_rows(job.other) &&
                             has_contiguous_rows(job.weight) &&
                             has_contiguous_rows(job.new_residual);
  return is_contiguous ? instruction_set(target).fused->rows[static_cast<int>(job.x.dtype)]
                       : reference::fused_row;
}

/// Runs of rows that stay within one matrix, shared among tasks.
struct Bands {
  Bands(const Shape& shape, const Target& target)
      : rows(clamped<int64_t>(kBandValues / shape.columns, 1, shape.rows)),
        in_matrix(ceil_div(shape.rows, rows)),
        count(shape.batch * in_matrix),
        tasks(static_cast<int>(clamped<int64_t>(shape.count() / kElementsPerThread, 1,
                                                min_of<int64_t>(target.processors, count)))),
        task_bytes(round_up(rows * shape.columns * int64_t{sizeof(float)}, Arena::kAlignment) +
                   (tasks > 1 ? kConversionLookahead : 0)) {}

  int64_t rows;
  int64_t in_matrix;
  int64_t count;
  int tasks;
  /// With a gap after the floats, so that encoding prefetches none that another task writes.
  int64_t task_bytes;
};

/// The part of a job whose rows stand alone that covers `values`, the rows from `first` on.
Quantize band_of(Quantize job, const Position& first, const View& values) {
  MutableView& codes = job.encode.codes;
  codes.data = byte_address(codes, first);
  codes.shape = values.shape;
  job.codes = codes;
  job.x = job.encode.x = values;
  job.blocks = {1, values.shape.rows, job.blocks.columns};
  job.scale.start_at(first);
  job.zero_point.start_at(first);
  job.encode.scale.start_at(first);
  job.encode.zero_point.start_at(first);
  job.encode.global_scale.start_at(first);
  return job;
}

class CpuFusedOps final : public FusedOps {
 public:
  [[nodiscard]] std::optional<int64_t> scratch_bytes(const FusedQuantize& job,
                                                     const Target& target) const override {
    if (!job.rows_stand_alone()) return std::nullopt;
    const Bands bands(job.values.x.shape, target);
    return bands.tasks * bands.task_bytes;
  }

  void write_codes(const FusedQuantize& job, std::byte* scratch,
                   const Queue& queue) const override {
    const Shape& shape = job.values.x.shape;
    const Bands bands(shape, queue.target);
    const auto fused_row = row_kernel(job.values, queue.target);
    const CallingThread thread;
    Queue alone{queue.device, queue.target, nullptr, &thread};
    alone.target.processors = 1;
    run_tasks(*queue.executor, bands.tasks, [&](int task) {
      auto* values = reinterpret_cast<float*>(scratch + task * bands.task_bytes);
      const int64_t end = bands.count * (task + 1) / bands.tasks;
      for (int64_t band = bands.count * task / bands.tasks; band < end; ++band) {
        const Position first{band / bands.in_matrix, band % bands.in_matrix * bands.rows, 0};
        const int64_t rows = min_of(bands.rows, shape.rows - first.row);
        for (int64_t i = 0; i < rows; ++i) {
          fused_row(job.values, {first.batch, first.row + i, 0}, values + i * shape.columns);
        }
        const Quantize part =
            band_of(job.quantize, first, View::matrix(values, DType::float32, rows, shape.columns));
        if (job.has_given_scales) {
          backend().encode(part.encode, alone);
        } else {
          backend().quantize(part, nullptr, alone);
        }
      }
    });
  }

  void write_values(const FusedOp& job, float* values, const Queue& queue) const override {
    const Shape& shape = job.x.shape;
    const auto fused_row = row_kernel(job, queue.target);
    parallel_for_each(*queue.executor, shape.batch * shape.rows, shape.columns, [&](int64_t row) {
      fused_row(job, row_position(shape, row), values + row * shape.columns);
    });
  }

  void normalize(const Normalize& job, const Queue& queue) const override {
    const auto kernel =
        instruction_set(queue.target).fused->normalize[static_cast<int>(job.x.dtype)];
    parallel_for_each(*queue.executor, job.x.shape.rows, job.x.shape.columns,
                      [&](int64_t row) { kernel(job, row); });
  }

  void merge(const MergeAttention& job, const Queue& queue) const override {
    const Shape& shape = job.out.shape;
    visit_float(job.out.dtype, [&]<class Float>(Float) {
      parallel_for_each(*queue.executor, shape.rows, shape.columns, [&](int64_t row) {
        for (int64_t column = 0; column < shape.columns; ++column) job.write<Float>(row, column);
      });
    });
  }

  void rotate(const Rotate& job, const Queue& queue) const override {
    const auto kernel =
        instruction_set(queue.target).fused->rotate[static_cast<int>(job.qkv.dtype)];
    const Shape& shape = job.qkv.shape;
    parallel_for_each(*queue.executor, shape.batch * shape.rows, shape.columns,
                      [&](int64_t token) { kernel(job, row_position(shape, token)); });
  }
};

}  // namespace

const FusedOps& CpuBackend::fused_ops() const {
  static const CpuFusedOps instance;
  return instance;
}

}  // namespace tightbit::cpu
