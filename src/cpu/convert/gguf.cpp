#include "cpu/convert/gguf.h"

#include <array>
#include <cstring>

#include "base/parallel.h"
#include "cpu/isa/targets.h"
#include "reference/kernels.h"

namespace tightbit::cpu {
namespace {

/// The encoders get this many values at a time: whole vectors of blocks, even from short rows.
constexpr int kBatchValues = 4096;
/// A value that is searched for counts as this many elements of simple work.
constexpr int kSearchCost = 8;

const GgufConversion& conversion_for(int format, const Queue& queue) {
  return instruction_set(queue.target).gguf_conversions->formats[format];
}

/// The same elements as one row, if they lie end to end.
template <class Void>
BasicView<Void> flattened(BasicView<Void> view) {
  if (is_dense(view)) view.shape = {1, 1, view.shape.count()};
  return view;
}

/// Calls `body(first, done, length)` for the part that each row has in `count` elements, from the
/// one with the row-major index `begin`. `done` counts those in the parts before.
template <class Body>
void for_each_part(const Shape& shape, int64_t begin, int64_t count, const Body& body) {
  for (int64_t done = 0; done < count;) {
    Position at = row_position(shape, (begin + done) / shape.columns);
    at.column = (begin + done) % shape.columns;
    const int64_t length = min_of(count - done, shape.columns - at.column);
    body(at, done, length);
    done += length;
  }
}

/// The address of those elements, or null unless they are neighbours in one row.
template <class Void>
auto* in_place(const BasicView<Void>& view, int64_t begin, int64_t count) {
  Position at = row_position(view.shape, begin / view.shape.columns);
  at.column = begin % view.shape.columns;
  const bool is_one_run = view.strides.column == 1 && at.column + count <= view.shape.columns;
  return is_one_run ? byte_address(view, at) : nullptr;
}

template <class T>
void copy_strided(const T* from, int64_t from_stride, int64_t count, T* to, int64_t to_stride) {
  if (from_stride == 1 && to_stride == 1) return void(std::memcpy(to, from, count * sizeof(T)));
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

/// Encodes `blocks` blocks from the `first`, through buffers where they do not lie end to end.
template <class T>
void encode_batch(GgufConversion::Encoder encode, const Format& format, const View& x,
                  const MutableView& codes, int64_t first, int64_t blocks) {
  const int64_t values = blocks * format.block_size;
  const int64_t bytes = blocks * format.type_size;
  std::array<T, kBatchValues> gathered;
  // No format takes more bytes than float16.
  std::array<uint8_t, kBatchValues * sizeof(uint16_t)> encoded;

  const void* from = in_place(x, first * format.block_size, values);
  if (from == nullptr) {
    for_each_part(x.shape, first * format.block_size, values,
                  [&](const Position& at, int64_t done, int64_t length) {
                    copy_strided(element<T>(x, at), x.strides.column, length, &gathered[done], 1);
                  });
    from = gathered.data();
  }
  uint8_t* to = in_place(codes, first * format.type_size, bytes);
  if (to != nullptr) return encode(from, x.dtype, blocks, to);
  encode(from, x.dtype, blocks, encoded.data());
  for_each_part(codes.shape, first * format.type_size, bytes,
                [&](const Position& at, int64_t done, int64_t length) {
                  copy_strided(&encoded[done], 1, length, byte_address(codes, at),
                               codes.strides.column);
                });
}

}  // namespace

void quantize_gguf(const Quantize& job, const Queue& queue) {
  const Format& format = formats()[job.format];
  const GgufConversion& kernels = conversion_for(job.format, queue);
  const auto encode = job.policy.rule == ScaleRule::mse ? kernels.encode_by_search : kernels.encode;
  const View x = flattened(job.x);
  const MutableView codes = flattened(job.codes);
  const int64_t blocks = job.blocks.count();
  const int64_t batch_blocks = kBatchValues / format.block_size;
  const int64_t work =
      int64_t{kBatchValues} * (encode == kernels.encode_by_search ? kSearchCost : 1);
  parallel_for_each(*queue.executor, ceil_div(blocks, batch_blocks), work, [&](int64_t batch) {
    const int64_t first = batch * batch_blocks;
    visit_float(x.dtype, [&]<class Float>(Float) {
      encode_batch<typename Float::Storage>(encode, format, x, codes, first,
                                            min_of(batch_blocks, blocks - first));
    });
  });
}

void dequantize_gguf(const Dequantize& job, const Queue& queue) {
  const Format& format = formats()[job.format];
  const auto dequantize = conversion_for(job.format, queue).dequantize;
  if (dequantize == nullptr || !has_contiguous_rows(job.codes) || !has_contiguous_rows(job.out)) {
    return reference::dequantize(job, *queue.executor);
  }
  Shape blocks = job.out.shape;
  blocks.columns /= format.block_size;
  if (is_dense(job.codes) && is_dense(job.out) && !job.global_scale.present()) {
    blocks = {1, 1, blocks.count()};
  }
  parallel_for(*queue.executor, blocks.count(), format.block_size, [&](int64_t begin, int64_t end) {
    for_each_part(blocks, begin, end - begin, [&](const Position& at, int64_t, int64_t length) {
      dequantize(byte_address(job.codes, {at.batch, at.row, at.column * format.type_size}), length,
                 job.global_scale.at({at.batch, at.row, 0}, 1.0F), job.out.dtype,
                 byte_address(job.out, {at.batch, at.row, at.column * format.block_size}));
    });
  });
}

}  // namespace tightbit::cpu
