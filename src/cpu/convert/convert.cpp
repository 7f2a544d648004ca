// Conversions of codes whose scales are in tables.
#include <algorithm>
#include <array>
#include <atomic>

#include "base/parallel.h"
#include "cpu/backend.h"
#include "cpu/convert/gguf.h"
#include "cpu/isa/targets.h"
#include "formats/scale_search.h"
#include "reference/kernels.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tightbit::cpu {
namespace {

/// The most columns of an undivided row that one call of a kernel is given.
constexpr int64_t kMaxColumns = 1 << 14;
/// Narrower blocks would leave most of each vector empty.
constexpr int64_t kMinBlockColumns = 4;
/// A whole tensor is measured in at most this many shares.
constexpr int64_t kMaxShares = 64;
/// An output of this size would not stay in the caches, so reading it in to write it is a waste.
constexpr int64_t kStreamedBytes = 16 << 20;

/// What is measured in one go is still in the second-level cache when it is encoded, beside the
/// next lot, which is being prefetched.
int64_t cached_elements() {
  constexpr int64_t kLeast = 1 << 17;
  constexpr int64_t kCacheBytesPerElement = 8;
  return max_of(processor().second_level_cache_bytes / kCacheBytesPerElement, kLeast);
}

/// The byte that holds the code of the value at `at`.
template <class Void>
auto* code_address(const BasicView<Void>& codes, int format, const Position& at) {
  return byte_address(codes, {at.batch, at.row, at.column * code_bits(format) / 8});
}

/// Whether the system has yet to find a page for this address.
bool is_unmapped([[maybe_unused]] void* address) {
#ifdef __linux__
  const auto offset = reinterpret_cast<std::uintptr_t>(address) % sysconf(_SC_PAGESIZE);
  unsigned char state = 0;
  return mincore(static_cast<std::byte*>(address) - offset, 1, &state) == 0 && (state & 1) == 0;
#else
  return false;
#endif
}

/// Decides RowSegment::streams for one output. A new page is cleared just before it is written, and
/// so is in the caches already.
class Streaming {
 public:
  explicit Streaming(const MutableView& out)
      : pays_(out.shape.count() * size_of(out.dtype) >= kStreamedBytes &&
              !is_unmapped(byte_address(
                  out, {out.shape.batch / 2, out.shape.rows / 2, out.shape.columns / 2}))) {}

  [[nodiscard]] bool suits(const void* first) const {
    return pays_ && reinterpret_cast<std::uintptr_t>(first) % kLineBytes == 0;
  }

 private:
  bool pays_;
};

void finish_streams() { std::atomic_thread_fence(std::memory_order_seq_cst); }

/// Null unless the vector kernels can convert between these views.
const CodecKernels* codec_for(int format, const View& floats, const View& codes,
                              int64_t block_columns, const Queue& queue) {
  const CodecKernels& codec = kernels_for(queue.target).of(floats.dtype).codecs[format];
  const int64_t columns = min_of(block_columns, floats.shape.columns);
  const bool usable = codec.encode != nullptr && has_contiguous_rows(floats) &&
                      has_contiguous_rows(codes) && floats.shape.count() > 0 &&
                      columns >= kMinBlockColumns && columns * code_bits(format) % 8 == 0;
  return usable ? &codec : nullptr;
}

/// Cuts the rows of a view into row segments of whole blocks, or of parts of an undivided row.
class RowSegments {
 public:
  RowSegments(const Shape& shape, int64_t block_columns)
      : shape_(shape),
        block_(block_columns < shape.columns ? block_columns : kMaxColumns),
        columns_(block_ * clamped<int64_t>(kMaxColumns / block_, 1, kMaxBlocks)),
        in_row_(ceil_div(shape.columns, columns_)) {}

  [[nodiscard]] int64_t count() const { return shape_.batch * shape_.rows * in_row_; }
  [[nodiscard]] int64_t elements_in_each() const { return ceil_div(shape_.columns, in_row_); }

  /// Calls `body(first element, segment)` for those from `begin` to `end`.
  template <class Body>
  void visit(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t index = begin; index < end; ++index) {
      Position at = row_position(shape_, index / in_row_);
      at.column = index % in_row_ * columns_;
      body(at, RowSegment{min_of(columns_, shape_.columns - at.column), block_});
    }
  }

 private:
  Shape shape_;
  int64_t block_;
  int64_t columns_;
  int64_t in_row_;
};

/// The entry of `block` if those of the blocks after it in its row follow it, or else null.
template <class Void>
Void* consecutive_entries(const BlockTable<ScaleEntries, Void>& table, const Position& block) {
  return table.strides.column == 1 ? table.address(block) : nullptr;
}

/// Calls `body(first element, segment, scalings)` for all of an Encode or a Dequantize.
template <class Job, class Body>
void for_each_scaled_stretch(const Job& job, const Shape& shape, const Queue& queue,
                             const Body& body) {
  const RowSegments segments(shape, job.scale.block_columns);
  const auto widen = kernels_for(queue.target).of(job.scale.entries).widen;
  const auto run = [&](int64_t begin, int64_t end) {
    Scalings scalings;
    segments.visit(begin, end, [&](const Position& at, RowSegment segment) {
      const auto count = static_cast<int>(ceil_div(segment.count, segment.block));
      const Position first{at.batch, job.scale.block_row(at.row),
                           job.scale.block_column(at.column)};
      const auto read = [&]<class Value>(const auto& table, Value absent, Value* out) {
        if (!table.present()) return void(std::fill_n(out, count, absent));
        for (int i = 0; i < count; ++i)
          out[i] = table.of_block({first.batch, first.row, first.column + i});
      };
      if (const void* entries = consecutive_entries(job.scale, first)) {
        widen(entries, count, scalings.scales, entries);
      } else {
        read(job.scale, 1.0F, scalings.scales);
      }
      read(job.zero_point, 0, scalings.zero_points);
      body(at, segment, scalings);
    });
    finish_streams();
  };
  parallel_for(*queue.executor, segments.count(), segments.elements_in_each(), run);
}

/// Makes the first `count` ranges empty, and those that `measure` touches with them.
void clear(Ranges& ranges, int64_t count) {
  constexpr int kMostLanes = kLineBytes / sizeof(float);
  for (float* ends : {ranges.lowest, ranges.highest})
    std::fill_n(ends, round_up(count, kMostLanes), 0.0F);
}

class Quantizer {
 public:
  Quantizer(const Quantize& job, const Queue& queue)
      : job_(job),
        queue_(queue),
        kernels_(kernels_for(queue.target)),
        floats_(kernels_.of(job.x.dtype)),
        codec_(floats_.codecs[job.format]),
        streaming_(job.codes) {}

  void choose_global_scale() const {
    const Range range = measure_all([&](const Position& at, RowSegment segment) {
      const Range all = measure_one(at, segment, true);
      return is_finite(all.highest) ? all : finite_range(at, segment.count);
    });
    *job_.new_global_scale = visit_format(
        job_.format, [&]<class F>(F) { return tightbit::choose_global_scale<F>(range.largest()); });
  }

  /// One scale for everything: the threads measure their shares, and then encode them.
  void quantize_whole() const {
    const Range range = measure_all([&](const Position& at, RowSegment segment) {
      return measure_one(at, segment, job_.policy.symmetric);
    });
    Scalings scalings;
    choose({}, {{range.lowest}, {range.highest}}, 1, scalings);
    backend().encode(job_.encode, queue_);
  }

  /// Measures a band of blocks that lie side by side, and encodes it while it is in the cache.
  void quantize_bands() const {
    const int64_t band_blocks = clamped<int64_t>(cached_elements() / job_.block.count(), 1,
                                                 min_of<int64_t>(kMaxBlocks, job_.blocks.columns));
    const int64_t in_row = ceil_div(job_.blocks.columns, band_blocks);
    const auto run = [&](int64_t begin, int64_t end) {
      for (int64_t band = begin; band < end; ++band) {
        Position block = row_position(job_.blocks, band / in_row);
        block.column = band % in_row * band_blocks;
        quantize_band(block,
                      static_cast<int>(min_of(band_blocks, job_.blocks.columns - block.column)));
      }
      finish_streams();
    };
    parallel_for(*queue_.executor, job_.blocks.batch * job_.blocks.rows * in_row,
                 band_blocks * job_.block.count(), run);
  }

 private:
  [[nodiscard]] Range measure_one(const Position& at, RowSegment segment, bool symmetric) const {
    Ranges ranges;
    clear(ranges, 1);
    floats_.measure(byte_address(job_.x, at), segment, symmetric, ranges);
    return {ranges.lowest[0], ranges.highest[0]};
  }

  [[nodiscard]] Range finite_range(const Position& at, int64_t count) const {
    Range range;
    for (int64_t i = 0; i < count; ++i) {
      const float value = load_float(byte_address(job_.x, at), job_.x.dtype, i);
      if (is_finite(value)) range.include(value);
    }
    return range;
  }

  /// Joins `range_of(first element, segment)` over the tensor.
  template <class RangeOf>
  [[nodiscard]] Range measure_all(const RangeOf& range_of) const {
    const RowSegments segments(job_.x.shape, ScaleTable::kUndivided);
    const int64_t shares = min_of(segments.count(), kMaxShares);
    std::array<Range, kMaxShares> ranges;
    parallel_for(
        *queue_.executor, shares, job_.x.shape.count() / shares, [&](int64_t begin, int64_t end) {
          Range range;
          segments.visit(segments.count() * begin / shares, segments.count() * end / shares,
                         [&](const Position& at, RowSegment segment) {
                           range.include(range_of(at, segment));
                         });
          ranges[begin] = range;
        });
    Range whole;
    for (const Range& range : std::span(ranges).first(shares)) whole.include(range);
    return whole;
  }

  void quantize_band(const Position& block, int count) const {
    const auto [first, shape] = job_.region(block);
    RowSegment segment{min_of(count * job_.block.columns, job_.x.shape.columns - first.column),
                       job_.block.columns};
    if (shape.rows > 1) {
      // Each row prefetches its part of the next band: the one beside this, or the first below.
      const bool is_last = first.column + segment.count == job_.x.shape.columns;
      segment.lookahead =
          size_of(job_.x.dtype) *
          (is_last ? shape.rows * job_.x.strides.row - first.column : segment.count);
    }
    const int64_t end_row = first.row + shape.rows;
    Ranges ranges;
    clear(ranges, count);
    for (Position at = first; at.row < end_row; ++at.row) {
      floats_.measure(byte_address(job_.x, at), segment, job_.policy.symmetric, ranges);
    }
    Scalings scalings;
    choose(block, ranges, count, scalings);
    for (Position at = first; at.row < end_row; ++at.row) {
      uint8_t* const codes = code_address(job_.codes, job_.format, at);
      segment.streams = streaming_.suits(codes);
      codec_.encode(byte_address(job_.x, at), segment, scalings, codes);
    }
  }

  /// Stores the scalings of `count` blocks in a row, and gives them with the global scale applied.
  void choose(const Position& first, const Ranges& ranges, int count, Scalings& scalings) const {
    const float global_scale = job_.encode.global_scale.at(job_.region(first).first, 1.0F);
    const auto block = [&](int i) { return Position{first.batch, first.row, first.column + i}; };
    if (job_.policy.rule == ScaleRule::mse) {
      visit_format(job_.format, [&]<class F>(F) {
        for (int i = 0; i < count; ++i) {
          const Scaling best =
              search<F>(job_.region(block(i)), {ranges.lowest[i], ranges.highest[i]}, global_scale);
          scalings.scales[i] = best.scale;
          scalings.zero_points[i] = best.zero_point;
        }
      });
    } else {
      kernels_.choose[job_.format](ranges, count, job_.policy, global_scale, scalings);
    }

    if (void* entries = consecutive_entries(job_.scale, first)) {
      kernels_.of(job_.scale.entries).narrow(scalings.scales, count, entries);
    } else {
      for (int i = 0; i < count; ++i) job_.scale.set(block(i), scalings.scales[i]);
    }
    if (job_.zero_point.present()) {
      for (int i = 0; i < count; ++i) job_.zero_point.set(block(i), scalings.zero_points[i]);
    }
    for (int i = 0; i < count; ++i)
      scalings.scales[i] = Encode::divisor(scalings.scales[i], global_scale);
  }

  /// Follows ScaleSearch::best, but tries all the candidates on each row as it is read.
  template <class F>
  [[nodiscard]] Scaling search(const Region& region, const Range& range, float global_scale) const {
    const ScaleSearch<F> rule(range, job_.policy, global_scale);
    Trial trial{rule.candidates(), global_scale, rule.kErrorSteps / range.largest()};
    if (trial.candidates == 1) return rule.candidate(0);
    for (int i = 0; i < trial.candidates; ++i) trial.scalings[i] = rule.candidate(i);
    const auto& [first, shape] = region;
    for (int64_t batch = first.batch; batch < first.batch + shape.batch; ++batch) {
      for (int64_t row = first.row; row < first.row + shape.rows; ++row) {
        codec_.add_errors(byte_address(job_.x, {batch, row, first.column}), shape.columns, trial);
      }
    }
    return trial
        .scalings[std::min_element(trial.errors, trial.errors + trial.candidates) - trial.errors];
  }

  const Quantize& job_;
  const Queue& queue_;
  const Kernels& kernels_;
  const FloatKernels& floats_;
  const CodecKernels& codec_;
  Streaming streaming_;
};

}  // namespace

void CpuBackend::encode(const Encode& job, const Queue& queue) const {
  const CodecKernels* codec =
      codec_for(job.format, job.x, job.codes, job.scale.block_columns, queue);
  if (codec == nullptr) return reference::encode(job, *queue.executor);
  const Streaming streaming(job.codes);
  for_each_scaled_stretch(
      job, job.x.shape, queue, [&](const Position& at, RowSegment segment, Scalings& scalings) {
        const float global_scale = job.global_scale.at(at, 1.0F);
        for (int64_t i = 0; i * segment.block < segment.count; ++i)
          scalings.scales[i] = Encode::divisor(scalings.scales[i], global_scale);
        uint8_t* const codes = code_address(job.codes, job.format, at);
        segment.streams = streaming.suits(codes);
        codec->encode(byte_address(job.x, at), segment, scalings, codes);
      });
}

void CpuBackend::quantize(const Quantize& job, std::byte* /*scratch*/, const Queue& queue) const {
  if (is_gguf(job.format)) return quantize_gguf(job, queue);
  if (codec_for(job.format, job.x, job.codes, job.block.columns, queue) == nullptr) {
    return reference::quantize(job, *queue.executor);
  }
  const Quantizer quantizer(job, queue);
  if (job.new_global_scale != nullptr) quantizer.choose_global_scale();
  if (job.blocks.count() == 1) return quantizer.quantize_whole();
  quantizer.quantize_bands();
}

void CpuBackend::dequantize(const Dequantize& job, const Queue& queue) const {
  if (is_gguf(job.format)) return dequantize_gguf(job, queue);
  const CodecKernels* codec =
      codec_for(job.format, job.out, job.codes, job.scale.block_columns, queue);
  if (codec == nullptr) return reference::dequantize(job, *queue.executor);
  const Streaming streaming(job.out);
  for_each_scaled_stretch(job, job.out.shape, queue,
                          [&](const Position& at, RowSegment segment, const Scalings& scalings) {
                            segment.streams = streaming.suits(byte_address(job.out, at));
                            codec->dequantize(code_address(job.codes, job.format, at), segment,
                                              scalings, job.global_scale.at(at, 1.0F),
                                              byte_address(job.out, at));
                          });
}

}  // namespace tightbit::cpu
