// The formats, and the standard (checkpoint) layout of a quantized matrix.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tightbit/view.h"

namespace tightbit {

/// The elements that share one scale. Blocks tile each matrix, and those at its edges are partial.
struct Block {
  /// As an extent: the whole axis.
  static constexpr std::int64_t kWhole = 0;

  std::int64_t rows = 1;
  std::int64_t columns = kWhole;

  /// One scale for everything: the only block that spans the batch.
  static constexpr Block tensor() { return {kWhole, kWhole}; }
  static constexpr Block row() { return {1, kWhole}; }
  bool operator==(const Block&) const = default;
};

/// One entry of the registry. Ops know it by its address: hold a reference, never a copy.
struct Format {
  /// The position in `formats()`. Store the name, not this.
  int id = 0;
  std::string_view name;
  DType data_dtype = DType::uint8;
  /// As in ggml: each `block_size` values of a row take `type_size` bytes. That need not be a
  /// Block.
  int block_size = 1;
  int type_size = 1;
  /// uint8 stands for the bytes of E4M3 scales in NVFP4, and of E8M0 scales in the MX formats.
  DType scale_dtype = DType::float32;
  /// A second type that the scales may have. Such a format takes given float32 scales too.
  std::optional<DType> other_scale_dtype;
  /// Empty if the format has no zero points.
  std::optional<DType> zero_point_dtype;
  Block default_block;
  /// Whether `default_block` is the only block that it takes.
  bool has_fixed_block = false;
  /// Whether `quantize` gives it a global scale. Any format may be given one by hand.
  bool has_global_scale = false;
  /// Whether its scales lie within `data`, as in GGUF's blocks. It then has no `scale`.
  bool has_inline_scales = false;
  /// Whether `linear` refuses to quantize activations to it.
  bool is_weight_only = false;
};

std::span<const Format> formats();

/// Throws ArgumentError, listing the names that exist, if `name` is not one of them.
const Format& format_named(std::string_view name);

/// The shape of `data` for values of this shape.
Shape data_shape(const Format& format, const Shape& values);

/// The shape of `scale` and `zero_point` for values of this shape.
Shape scale_shape(const Block& block, const Shape& values);

/// value = (code - zero_point) * scale * global_scale
///
/// The zero point is 0 where there is none, but 8 for the unsigned codes of INT4.
template <class Void>
struct BasicQuantizedView {
  const Format* format = nullptr;
  Block block;
  BasicView<Void> data;
  /// Left empty if the format `has_inline_scales`.
  BasicView<Void> scale;
  std::optional<BasicView<Void>> zero_point;
  /// float32 of shape [batch or 1, rows or 1, 1].
  std::optional<BasicView<Void>> global_scale;

  /// The shape of the values.
  [[nodiscard]] constexpr Shape shape() const {
    return {data.shape.batch, data.shape.rows,
            data.shape.columns / format->type_size * format->block_size};
  }

  template <class Const>
    requires(std::is_same_v<Const, const void> && !std::is_const_v<Void>)
  constexpr operator BasicQuantizedView<Const>() const {
    return {format, block, data, scale, zero_point, global_scale};
  }
};

using QuantizedView = BasicQuantizedView<const void>;
using MutableQuantizedView = BasicQuantizedView<void>;

}  // namespace tightbit
