// The steps around a decoder layer's products, as a back end receives them. Within a job all views
// have one dtype and contiguous rows.
#pragma once

#include "base/views.h"
#include "numeric/fused.h"
#include "tightbit/decoder.h"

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

struct Rotate {
  /// One head of one token.
  struct Head {
    const void* from;
    void* to;
    RowNorm norm;
    /// Zero for a head of the values.
    int pairs;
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
  Heads keys;
  Heads values;

  [[nodiscard]] TB_HD int64_t heads() const { return queries.count + keys.count + values.count; }

  [[nodiscard]] TB_HD Head head(const Position& token, int64_t index) const {
    const void* from = byte_address(qkv, {token.batch, token.row, index * head_size});
    const auto to = [&](const Heads& heads, int64_t own) TB_INLINE_LAMBDA -> void* {
      return byte_address(heads.first, token) + own * heads.stride * size_of(qkv.dtype);
    };
    if (index < queries.count) return {from, to(queries, index), query_norm, pairs};
    index -= queries.count;
    if (index < keys.count) return {from, to(keys, index), key_norm, pairs};
    return {from, to(values, index - keys.count), {}, 0};
  }
};

}  // namespace tightbit
