// The steps around a decoder layer's products, as a back end receives them. Within a job all views
// have one dtype and contiguous rows.
#pragma once

#include <array>
#include <limits>

#include "backend/matmul.h"
#include "base/views.h"
#include "numeric/fused.h"
#include "tightbit/detail/decoder.h"

namespace tightbit {

/// It may be absent, and then changes nothing.
struct RowNorm {
  const void* weight = nullptr;
  float weight_offset = 0.0F;
  InverseRms inverse_rms;

  [[nodiscard]] TB_HD bool present() const { return weight != nullptr; }

  /// `factor` is the row's, from `inverse_rms`.
  template <class Value>
  [[nodiscard]] TB_HD Value apply(Value value, float factor, Value of_weight) const {
    return value * factor * (of_weight + weight_offset);
  }
};

/// out = residual + residual_scale * norm(x), on single matrices. `out` may be `x`.
struct Normalize {
  View x;
  RowNorm norm;
  /// Without data if there is none.
  View residual;
  float residual_scale = 1.0F;
  MutableView out;
};

/// Products of one float x by packed weights, and the steps around them, for a single launch.
struct FusedProducts {
  static constexpr int kMost = 3;

  /// Each writes its own columns of the result, or with an activation all of them.
  std::span<const Matmul> products;
  RowNorm norm;
  std::optional<Activation> activation;
  /// Without data if there is none.
  View residual;
  float residual_scale = 1.0F;
};

/// How much of that a back end can do in one launch.
enum class Fusion : uint8_t { none, all_but_norm, all };

/// Joins the parts of an attention that was split along its keys.
/// Some values, weighted by the exponentials of their scores less the largest.
struct SoftmaxSum {
  static constexpr float kLeast = std::numeric_limits<float>::lowest();

  float largest;
  float weight;
  float sum;

  /// FlashAttention gives a part with no keys a `log_sum` of plus infinity.
  TB_HD static SoftmaxSum of_part(float log_sum, float value) {
    if (log_sum == std::numeric_limits<float>::infinity()) return {kLeast, 0.0F, 0.0F};
    return {log_sum, 1.0F, value};
  }
  TB_HD void add(const SoftmaxSum& other) {
    const float top = max_of(largest, other.largest);
    const float own = __builtin_expf(largest - top);
    const float theirs = __builtin_expf(other.largest - top);
    *this = {top, own * weight + theirs * other.weight, own * sum + theirs * other.sum};
  }
  [[nodiscard]] TB_HD float mean() const { return sum / weight; }
};

struct MergeAttention : detail::MergeArguments {
  [[nodiscard]] TB_HD SoftmaxSum of_sink(int64_t row) const {
    if (sinks.data == nullptr) return {SoftmaxSum::kLeast, 0.0F, 0.0F};
    const int64_t index = row % sinks.shape.columns * sinks.strides.column;
    return {load_float(sinks.data, sinks.dtype, index), 1.0F, 0.0F};
  }

  template <class Float>
  void write(int64_t row, int64_t column) const {
    using Storage = typename Float::Storage;
    SoftmaxSum sum = of_sink(row);
    for (int64_t part = 0; part < parts.shape.batch; ++part) {
      sum.add(SoftmaxSum::of_part(*element<float>(log_sums, {0, part, row}),
                                  Float::widen(*element<Storage>(parts, {part, row, column}))));
    }
    *element<Storage>(out, {0, row, column}) = Float::narrow(sum.mean());
  }
};

struct Rotate {
  /// One head of one token.
  struct Head {
    const void* from;
    /// Null if it falls outside the cache.
    void* to;
    RowNorm norm;
    /// Zero for a head of the values.
    int pairs;
    int copies = 1;
  };

  View qkv;
  /// With the batch of `qkv`.
  View cos;
  View sin;
  int head_size = 0;
  int pairs = 0;
  /// From a pair's first entry in `cos` and `sin` to its second.
  int table_step = 0;
  RowNorm query_norm;
  RowNorm key_norm;
  Heads queries;
  int query_copies = 1;
  int64_t copy_stride = 0;
  Heads keys;
  Heads values;
  /// Without data if the keys and the values have only the tokens' rows.
  Indexes first_row;

  [[nodiscard]] TB_HD int64_t heads() const { return queries.count + keys.count + values.count; }

  [[nodiscard]] TB_HD Head head(const Position& token, int64_t index) const {
    const void* from = byte_address(qkv, {token.batch, token.row, index * head_size});
    const auto to = [&](const Heads& heads, int64_t own, int64_t first) TB_INLINE_LAMBDA -> void* {
      if (first < -token.row || first >= heads.first.shape.rows - token.row) return nullptr;
      return byte_address(heads.first, {token.batch, first + token.row, 0}) +
             own * heads.stride * size_of(qkv.dtype);
    };
    if (index < queries.count)
      return {from, to(queries, index, 0), query_norm, pairs, query_copies};
    const int64_t first = first_row.data == nullptr ? 0 : first_row.at(0);
    index -= queries.count;
    if (index < keys.count) return {from, to(keys, index, first), key_norm, pairs};
    return {from, to(values, index - keys.count, first), {}, 0};
  }
};

}  // namespace tightbit
