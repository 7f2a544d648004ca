#include <cstring>

#include "base/parallel.h"
#include "formats/gguf/encode.h"
#include "formats/scale_search.h"
#include "reference/elements.h"
#include "reference/kernels.h"

namespace tightbit::reference {
namespace {

template <class Body>
void for_each_element(const Shape& shape, const Executor& executor, const Body& body) {
  parallel_for_each(executor, shape.batch * shape.rows, shape.columns, [&](int64_t row) {
    for (Position at = row_position(shape, row); at.column < shape.columns; ++at.column) body(at);
  });
}

template <class Body>
void for_each_value(const View& x, const Region& region, const Body& body) {
  const auto& [first, shape] = region;
  for (int64_t batch = 0; batch < shape.batch; ++batch) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t column = 0; column < shape.columns; ++column) {
        body(float_at(x, {first.batch + batch, first.row + row, first.column + column}));
      }
    }
  }
}

template <class F>
Scaling scaling_of(const Quantize& job, const Region& region) {
  Range range;
  for_each_value(job.x, region, [&](float value) { range.include(value); });
  const ScaleSearch<F> search(range, job.policy, job.encode.global_scale.at(region.first, 1.0F));
  return search.best([&](const Scaling& scaling) {
    uint64_t total = 0;
    for_each_value(job.x, region,
                   [&](float value) { total += search.squared_error(value, scaling); });
    return total;
  });
}

template <class F, bool Searches>
void quantize_block(const Quantize& job, const Position& block) {
  float values[F::kGroups][F::kGroup];
  for (int i = 0; i < F::kValues; ++i) {
    values[i / F::kGroup][i % F::kGroup] =
        float_at(job.x, {block.batch, block.row, block.column * F::kValues + i});
  }
  const gguf::StridedBytes<uint8_t> bytes{
      element<uint8_t>(job.codes, {block.batch, block.row, block.column * F::kBytes}),
      job.codes.strides.column};
  gguf::encode_block<F, gguf::OneLane, Searches>(values, [&](int group, const auto& encoded) {
    gguf::for_each_piece(group, encoded, [&](const gguf::Bits& place, int32_t bits) {
      gguf::write(bytes, {place}, static_cast<uint32_t>(bits));
    });
  });
}

void quantize_blocks(const Quantize& job, const Executor& executor) {
  visit_gguf(job.format, [&]<class F>(F) {
    gguf::visit_rule<F>(job.policy.rule, [&]<bool Searches>(std::bool_constant<Searches>) {
      parallel_for_each(executor, job.blocks.count(), F::kValues, [&](int64_t index) {
        quantize_block<F, Searches>(job, job.block_position(index));
      });
    });
  });
}

void dequantize_blocks(const Dequantize& job, const Executor& executor) {
  const float limit = visit_float(job.out.dtype, []<class Out>(Out) { return Out::kMax; });
  visit_gguf(job.format, [&]<class F>(F) {
    for_each_element(job.out.shape, executor, [&](const Position& at) {
      const gguf::StridedBytes<const uint8_t> row{
          element<uint8_t>(job.codes, {at.batch, at.row, 0}), job.codes.strides.column};
      store_float(job.out.data, job.out.dtype, offset_of(job.out.strides, at),
                  scaled_block_value(gguf::value_at<F>(row, at.column),
                                     job.global_scale.at(at, 1.0F), limit));
    });
  });
}

template <class T>
void copy_elements(const View& from, const MutableView& to, const Executor& executor) {
  for_each_element(from.shape, executor, [&](const Position& at) {
    std::memcpy(element<T>(to, at), element<T>(from, at), sizeof(T));
  });
}

}  // namespace

void copy(const View& from, const MutableView& to, const Executor& executor) {
  switch (size_of(from.dtype)) {
    case 1:
      return copy_elements<uint8_t>(from, to, executor);
    case 2:
      return copy_elements<uint16_t>(from, to, executor);
    default:
      return copy_elements<uint32_t>(from, to, executor);
  }
}

void encode(const Encode& job, const Executor& executor) {
  visit_format(job.format, [&]<class F>(F) {
    for_each_element(job.codes.shape, executor,
                     [&](const Position& at) { encode_byte<F>(job, at); });
  });
}

void quantize(const Quantize& job, const Executor& executor) {
  if (is_gguf(job.format)) return quantize_blocks(job, executor);
  visit_format(job.format, [&]<class F>(F) {
    if (job.new_global_scale != nullptr) {
      float amax = 0.0F;
      for_each_value(job.x, {{}, job.x.shape}, [&](float value) {
        if (is_finite(value)) amax = max_of(amax, std::abs(value));
      });
      *job.new_global_scale = choose_global_scale<F>(amax);
    }
    parallel_for_each(executor, job.blocks.count(), job.block.count(), [&](int64_t index) {
      const Position block = job.block_position(index);
      job.store(block, scaling_of<F>(job, job.region(block)));
    });
  });
  encode(job.encode, executor);
}

void dequantize(const Dequantize& job, const Executor& executor) {
  if (is_gguf(job.format)) return dequantize_blocks(job, executor);
  visit_format(job.format, [&]<class F>(F) {
    visit_float(job.out.dtype, [&]<class Out>(Out) {
      for_each_element(job.out.shape, executor,
                       [&](const Position& at) { dequantize_element<F, Out>(job, at); });
    });
  });
}

void sum_rows(const View& codes, int32_t* sums, const Executor& executor) {
  parallel_for_each(executor, codes.shape.rows, codes.shape.columns, [&](int64_t row) {
    int64_t sum = 0;
    for (Position at{0, row, 0}; at.column < codes.shape.columns; ++at.column) {
      sum += *element<int8_t>(codes, at);
    }
    sums[row] = static_cast<int32_t>(sum);
  });
}

void pack_codes(const Reorder& job, const Executor& executor) {
  const Shape& shape = job.standard.shape;
  const int64_t stride = job.order.panel_stride(shape.columns);
  const Shape padded{1, round_up(shape.rows, job.order.panel_rows), stride / job.order.panel_rows};
  for_each_element(padded, executor, [&](const Position& at) {
    const bool inside = at.row < shape.rows && at.column < shape.columns;
    job.packed[job.order.offset(at.row, at.column, stride)] =
        inside ? *element<uint8_t>(job.standard, at) : 0;
  });
}

void unpack_codes(const Reorder& job, const Executor& executor) {
  const int64_t stride = job.order.panel_stride(job.standard.shape.columns);
  for_each_element(job.standard.shape, executor, [&](const Position& at) {
    *element<uint8_t>(job.standard, at) = job.packed[job.order.offset(at.row, at.column, stride)];
  });
}

}  // namespace tightbit::reference
