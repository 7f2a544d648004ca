// A product as a kernel receives it: validated, with contiguous rows, and with each scale sorted
// into those that apply in the mainloop and those that apply in the epilogue.
#pragma once

#include "base/views.h"
#include "formats/block_table.h"
#include "formats/code_order.h"
#include "formats/registry.h"
#include "numeric/floats.h"
#include "tightbit/experts.h"

namespace tightbit {

/// The narrowest type in which every code times its block scale is as good as in fp32, once each
/// row is divided by its normalizer. `pack` finds it, on devices whose kernels need to know.
enum class SafeType : uint8_t { unknown, float32, bfloat16, float16, fp8 };

/// The activations [M, K] or the weight [N, K].
struct Operand {
  static constexpr int kFloats = -1;

  /// A format's id, or kFloats for elements of `dtype`.
  int format = kFloats;
  DType dtype = DType::float32;
  const uint8_t* data = nullptr;
  /// Activations are always row-major.
  CodeOrder order;
  /// Bytes from one panel (one row, if row-major) to the next.
  int64_t stride = 0;

  /// Scales that change along K. They apply in the mainloop.
  ScaleTable block_scale;
  /// Scales that do not. They apply in the epilogue.
  ScaleTable row_scale;
  ScaleTable global_scale;
  ZeroPointTable zero_point;
  /// The sum of each row's codes. A packed INT8 weight always has them; otherwise they are there
  /// when the product `has_integer_sums` and the other operand has zero points.
  const int32_t* sums = nullptr;
  SafeType safe_type = SafeType::unknown;
  /// If `safe_type` is known: for each row, the power of two at or below its largest block scale.
  const float* normalizers = nullptr;

  [[nodiscard]] TB_HD bool is_quantized() const { return format != kFloats; }

  /// Only a weight can be in one of GGUF's formats. It has no tables but `global_scale`.
  [[nodiscard]] TB_HD bool is_gguf() const { return tightbit::is_gguf(format); }

  /// The bytes of `columns` elements in a row-major row.
  [[nodiscard]] TB_HD int64_t row_bytes(int64_t columns) const {
    if (is_gguf())
      return visit_gguf(format, [&]<class F>(F) { return columns / F::kValues * F::kBytes; });
    return is_quantized() ? columns * code_bits(format) / 8 : columns * size_of(dtype);
  }

  template <class F>
  [[nodiscard]] TB_HD bool is() const {
    return format == kFormatId<F>;
  }

  /// What the final accumulators of this row are multiplied by.
  [[nodiscard]] TB_HD float factor(int64_t row) const {
    return row_scale.at({0, row, 0}, 1.0F) * global_scale.at({0, row, 0}, 1.0F);
  }
};

struct Bias {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 0;

  /// Without a bias, -0: adding that changes no value, not even the sign of a zero.
  [[nodiscard]] TB_HD float at(int64_t channel) const {
    return data == nullptr ? -0.0F : load_float(data, dtype, channel * stride);
  }

  TB_HD void skip(int64_t elements) {
    if (data != nullptr) data = static_cast<const uint8_t*>(data) + elements * size_of(dtype);
  }
};

/// The expert of each pair: a token and one of its slots, numbered token * slots + slot.
struct Routing {
  /// Those of the first token.
  Indexes ids;
  int64_t token_stride = 0;
  int slots = 0;
  int pairs = 0;
  int experts = 0;
  Indexes expert_map;
  /// Negative if there is no map.
  int64_t mapped_ids = -1;

  /// `experts` stands for none.
  [[nodiscard]] TB_HD int expert_of(int pair) const {
    return expert_named(
        load_index(ids.data, ids.dtype, pair / slots * token_stride + pair % slots * ids.stride));
  }
  [[nodiscard]] TB_HD int expert_named(int64_t id) const {
    if (mapped_ids >= 0) id = id >= 0 && id < mapped_ids ? expert_map.at(id) : -1;
    return id >= 0 && id < experts ? static_cast<int>(id) : experts;
  }
};

/// The routing weights, [T, k].
struct PairWeights {
  View values;
  /// Otherwise they all count as one.
  bool apply = false;

  [[nodiscard]] TB_HD int slots() const { return static_cast<int>(values.shape.columns); }
  [[nodiscard]] TB_HD float at(int64_t token, int slot) const {
    return apply
               ? load_float(values.data, values.dtype, offset_of(values.strides, {0, token, slot}))
               : 1.0F;
  }
};

/// Rows that are not copied out of x: row r is x's row pair_of_row[r] / slots.
struct GatheredRows {
  /// On the device.
  const int32_t* pair_of_row = nullptr;
  int slots = 0;
  int rows = 0;
};

/// Runs of tokens, each of which meets a weight and a bias of its own. The product has those of the
/// first.
struct Groups {
  /// Of tokens, channels, columns and groups, with room to round up in 32 bits.
  static constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);

  /// Zero for a dense product.
  int count = 0;
  /// On the device. A GPU's kernels must be safe with any values.
  Indexes ends;
  /// If this has pairs, it takes the place of `ends`. Each pair is then a group, with the row of
  /// `out` that has its number, and pairs / M neighbours share a token.
  Routing unsorted;
  /// Only for a kernel that `gathers`. If this has rows, the runs and `out` count those.
  GatheredRows gathered;
  /// A zero on the device, or null. A persistent kernel may count there the tiles that it hands
  /// out.
  uint32_t* tile_counter = nullptr;
  /// Whether those are complete before the stream's previous kernel starts its dependents.
  bool is_ready = false;
  /// Whether the rows after the last run get zeros. Otherwise they may hold anything.
  bool clears_rest = false;
  /// How many rows are expected to be in a group at all. Only speed depends on it.
  int likely_rows = 0;
  /// Only for a kernel that `can_activate`: `out` takes the activation of the outputs.
  bool activates = false;
  Activation activation;
  /// Only for a kernel that `can_combine`. If these apply, `out` has a row for each token, which
  /// takes the weighted sum of its pairs' outputs.
  PairWeights weights;
  /// From one packed weight, with all its tables, to the next.
  int64_t weight_bytes = 0;
  /// In elements.
  int64_t bias_stride = 0;

  /// Of the sorted runs, where x has `m`.
  [[nodiscard]] TB_HD int rows(int64_t m) const {
    return gathered.rows > 0 ? gathered.rows : static_cast<int>(m);
  }

  /// Moves the first group's operands to those of another.
  TB_HD void select(int group, Operand& w, Bias& bias) const {
    const auto move = [&]<class T>(const T*& data) TB_INLINE_LAMBDA {
      if (data == nullptr) return;
      const void* moved = reinterpret_cast<const uint8_t*>(data) + group * weight_bytes;
      data = static_cast<const T*>(moved);
    };
    move(w.data);
    move(w.block_scale.data);
    move(w.row_scale.data);
    move(w.global_scale.data);
    move(w.zero_point.data);
    move(w.sums);
    move(w.normalizers);
    bias.skip(group * bias_stride);
  }
};

struct Output {
  void* data = nullptr;
  DType dtype = DType::float32;
  /// In elements. Rows are contiguous, at any alignment.
  int64_t stride = 0;
};

/// One row's share in the zero-point correction.
struct IntegerOffset {
  int32_t zero_point = 0;
  int32_t sum = 0;
};

/// Activations that are still floats, and that the call asks to have quantized to `x.format`.
struct PendingQuantization {
  bool is_pending = false;
  /// Whether their scales are yet to be found. The tables of `x` then give only the blocks.
  bool is_dynamic = false;
  DType dtype = DType::float32;
};

/// out[token, channel] = (acc * x.factor(token)) * w.factor(channel) + bias.at(channel)
/// in fp32 with no fused operation, then rounded once. M and N are positive; K may be zero.
struct Matmul {
  /// The longest sum of INT8 products that always fits int32.
  static constexpr int64_t kMaxInt32K = (int64_t{1} << 17) - 1;

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand x;
  Operand w;
  Bias bias;
  Output out;
  /// The weight and its tables are complete before the stream's earlier work is.
  bool weight_is_packed = false;
  /// The zero point of `x` where it has no table: 1 makes `w.sums` a plain offset.
  int32_t default_x_zero_point = 0;
  /// Whether a kernel may round each of the weight's codes, times its block scale, to 8 bits.
  bool may_round_weight = false;
  /// Whether float activations may be rounded to 8 bits, in a way that no outlier spoils.
  bool may_round_activations = false;
  /// Only a kernel that `quantizes_activations` is launched with one pending.
  PendingQuantization quantization;
  /// Only ExpertOps::grouped_kernels are given any.
  Groups groups;

  [[nodiscard]] bool is_empty() const { return m == 0 || n == 0 || k == 0; }
  [[nodiscard]] TB_HD bool has_block_scales() const {
    return x.block_scale.present() || w.block_scale.present();
  }
  [[nodiscard]] TB_HD bool has_x_zero_points() const {
    return x.zero_point.present() || default_x_zero_point != 0;
  }
  [[nodiscard]] TB_HD bool has_zero_points() const {
    return has_x_zero_points() || w.zero_point.present();
  }

  /// Whether the whole sum is one exact integer. Kernels then multiply the bare codes, and take
  /// the zero points out afterwards with `corrected`.
  [[nodiscard]] TB_HD bool has_integer_sums() const {
    return x.is<Int8>() && w.is<Int8>() && !has_block_scales();
  }

  [[nodiscard]] TB_HD IntegerOffset token_offset(int64_t token) const {
    return {x.zero_point.at({0, token, 0}, default_x_zero_point),
            w.zero_point.present() ? x.sums[token] : 0};
  }
  [[nodiscard]] TB_HD IntegerOffset channel_offset(int64_t channel) const {
    return {w.zero_point.at({0, channel, 0}, 0), has_x_zero_points() ? w.sums[channel] : 0};
  }

  /// sum((x - zx) * (w - zw)) from sum(x * w). Unsigned, so that absurd zero points only wrap.
  [[nodiscard]] TB_HD float corrected(int64_t sum, IntegerOffset token,
                                      IntegerOffset channel) const {
    const auto wide = [](int64_t value) TB_INLINE_LAMBDA { return static_cast<uint64_t>(value); };
    const uint64_t token_sum = wide(token.sum) - wide(k) * wide(token.zero_point);
    return static_cast<float>(static_cast<int64_t>(wide(sum) -
                                                   wide(token.zero_point) * wide(channel.sum) -
                                                   wide(channel.zero_point) * token_sum));
  }
};

/// The library is built with contraction off, so this stays three operations.
TB_HD float apply_epilogue(float acc, float token_factor, float channel_factor, float bias) {
  return acc * token_factor * channel_factor + bias;
}

}  // namespace tightbit
