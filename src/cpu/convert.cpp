#include "cpu/convert.h"

#include <algorithm>
#include <array>

#include "base/parallel.h"
#include "cpu/isa/levels.h"
#include "reference/kernels.h"

namespace tightbit::cpu {
namespace {

/// The most blocks, and the most columns, that one call of a kernel is given.
constexpr int64_t kMaxBlocks = 64;
constexpr int64_t kMaxColumns = 1 << 14;
/// Narrower blocks would leave most of each vector empty.
constexpr int64_t kMinBlockColumns = 4;
/// What is measured in one go is still in the second-level cache when it is encoded.
constexpr int64_t kCachedElements = 1 << 17;

template <class T>
using PerBlock = std::array<T, kMaxBlocks>;

template <class Void>
auto* address(const BasicView<Void>& view, const Position& at) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const uint8_t, uint8_t>;
  return static_cast<Byte*>(view.data) + offset_of(view.strides, at) * size_of(view.dtype);
}

/// Null unless the vector kernels can convert between these views.
const CodecKernels* codec_for(int format, const View& floats, const View& codes,
                              int64_t block_columns, const Queue& queue) {
  const CodecKernels& codec = kernels_at(queue.target.level).of(floats.dtype).codecs[format];
  const bool usable = codec.encode != nullptr && has_contiguous_rows(floats) &&
                      has_contiguous_rows(codes) && floats.shape.count() > 0 &&
                      min_of(block_columns, floats.shape.columns) >= kMinBlockColumns;
  return usable ? &codec : nullptr;
}

/// Cuts the rows of a view into stretches of whole blocks, or of parts of an undivided row.
class Stretches {
 public:
  Stretches(const Shape& shape, int64_t block_columns)
      : shape_(shape),
        block_(block_columns < shape.columns ? block_columns : kMaxColumns),
        columns_(block_ * clamped<int64_t>(kMaxColumns / block_, 1, kMaxBlocks)),
        in_row_(ceil_div(shape.columns, columns_)) {}

  [[nodiscard]] int64_t count() const { return shape_.batch * shape_.rows * in_row_; }
  [[nodiscard]] int64_t elements_in_each() const { return ceil_div(shape_.columns, in_row_); }

  /// Calls `body(first element, stretch)` for those from `begin` to `end`.
  template <class Body>
  void visit(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t index = begin; index < end; ++index) {
      Position at = row_position(shape_, index / in_row_);
      at.column = index % in_row_ * columns_;
      body(at, Stretch{min_of(columns_, shape_.columns - at.column), block_});
    }
  }

 private:
  Shape shape_;
  int64_t block_;
  int64_t columns_;
  int64_t in_row_;
};

/// Calls `body(first element, stretch, scalings)` for all of an Encode or a Dequantize.
template <class Job, class Body>
void for_each_scaled_stretch(const Job& job, const Shape& shape, const Queue& queue,
                             const Body& body) {
  const Stretches stretches(shape, job.scale.block_columns);
  const auto run = [&](int64_t begin, int64_t end) {
    PerBlock<Scaling> scalings;
    stretches.visit(begin, end, [&](const Position& at, Stretch stretch) {
      Position block{at.batch, job.scale.block_row(at.row), job.scale.block_column(at.column)};
      for (int64_t i = 0; i * stretch.block < stretch.count; ++i, ++block.column) {
        if (job.scale.present()) scalings[i].scale = job.scale.of_block(block);
        if (job.zero_point.present()) scalings[i].zero_point = job.zero_point.of_block(block);
      }
      body(at, stretch, scalings.data());
    });
  };
  parallel_for(*queue.executor, stretches.count(), stretches.elements_in_each(), run);
}

/// Chooses and stores the scalings of `count` blocks in a row.
void choose_scalings(const Quantize& job, Position block, const Range* ranges, int64_t count,
                     Scaling* scalings) {
  visit_format(job.format, [&]<class F>(F) {
    for (int64_t i = 0; i < count; ++i, ++block.column) {
      scalings[i] = choose_scaling<F>(ranges[i], job.policy);
      job.store(block, scalings[i]);
    }
  });
}

/// One scale for everything: the threads measure their shares, and then encode them.
void quantize_whole(const Quantize& job, const FloatKernels& kernels, const Queue& queue) {
  const Stretches stretches(job.x.shape, ScaleTable::kUndivided);
  const int64_t shares = min_of(stretches.count(), kMaxBlocks);
  PerBlock<Range> ranges;
  parallel_for(*queue.executor, shares, job.x.shape.count() / shares,
               [&](int64_t begin, int64_t end) {
                 Range range;
                 stretches.visit(
                     stretches.count() * begin / shares, stretches.count() * end / shares,
                     [&](const Position& at, Stretch stretch) {
                       kernels.measure(address(job.x, at), stretch, job.policy.symmetric, &range);
                     });
                 ranges[begin] = range;
               });
  Range whole;
  for (const Range& range : ranges) whole.include(range);
  Scaling scaling;
  choose_scalings(job, {}, &whole, 1, &scaling);
  encode(job.encode, queue);
}

/// Measures a band of blocks that lie side by side, and encodes it while it is in the cache.
void quantize_bands(const Quantize& job, const FloatKernels& kernels, const Queue& queue) {
  const int64_t band_blocks = clamped<int64_t>(kCachedElements / job.block.count(), 1,
                                               min_of(kMaxBlocks, job.blocks.columns));
  const int64_t in_row = ceil_div(job.blocks.columns, band_blocks);
  const auto run = [&](int64_t begin, int64_t end) {
    PerBlock<Range> ranges;
    PerBlock<Scaling> scalings;
    for (int64_t band = begin; band < end; ++band) {
      Position block = row_position(job.blocks, band / in_row);
      block.column = band % in_row * band_blocks;
      const int64_t blocks = min_of(band_blocks, job.blocks.columns - block.column);
      const auto [first, shape] = job.region(block);
      const Stretch stretch{min_of(blocks * job.block.columns, job.x.shape.columns - first.column),
                            job.block.columns};
      const int64_t end_row = first.row + shape.rows;

      std::fill_n(ranges.begin(), blocks, Range{});
      for (Position at = first; at.row < end_row; ++at.row) {
        kernels.measure(address(job.x, at), stretch, job.policy.symmetric, ranges.data());
      }
      choose_scalings(job, block, ranges.data(), blocks, scalings.data());
      for (Position at = first; at.row < end_row; ++at.row) {
        kernels.codecs[job.format].encode(address(job.x, at), stretch, scalings.data(),
                                          address(job.codes, at));
      }
    }
  };
  parallel_for(*queue.executor, job.blocks.batch * job.blocks.rows * in_row,
               band_blocks * job.block.count(), run);
}

}  // namespace

void encode(const Encode& job, const Queue& queue) {
  const CodecKernels* codec =
      codec_for(job.format, job.x, job.codes, job.scale.block_columns, queue);
  if (codec == nullptr || job.global_scale.present())
    return reference::encode(job, *queue.executor);
  for_each_scaled_stretch(
      job, job.x.shape, queue, [&](const Position& at, Stretch stretch, const Scaling* scalings) {
        codec->encode(address(job.x, at), stretch, scalings, address(job.codes, at));
      });
}

void quantize(const Quantize& job, const Queue& queue) {
  if (job.policy.rule == ScaleRule::mse ||
      codec_for(job.format, job.x, job.codes, job.block.columns, queue) == nullptr) {
    return reference::quantize(job, *queue.executor);
  }
  const FloatKernels& kernels = kernels_at(queue.target.level).of(job.x.dtype);
  if (job.blocks.count() == 1) return quantize_whole(job, kernels, queue);
  quantize_bands(job, kernels, queue);
}

void dequantize(const Dequantize& job, const Queue& queue) {
  const CodecKernels* codec =
      codec_for(job.format, job.out, job.codes, job.scale.block_columns, queue);
  if (codec == nullptr) return reference::dequantize(job, *queue.executor);
  for_each_scaled_stretch(job, job.out.shape, queue,
                          [&](const Position& at, Stretch stretch, const Scaling* scalings) {
                            codec->dequantize(address(job.codes, at), stretch, scalings,
                                              job.global_scale.at(at, 1.0F), address(job.out, at));
                          });
}

}  // namespace tightbit::cpu
