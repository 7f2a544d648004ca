// What GGUF's block formats share. A block holds its own scales, and is cut into groups:
//
//   value = (scale * sub_scale) * level + (min * sub_min)      or minus, by the format's Offset
//
// `scale` and `min` are float16, one each to a block. `sub_scale` and `sub_min` are small integers,
// one each to a group, and count as 1 in a format without them. Every product is exact in fp32.
#pragma once

#include <concepts>

#include "formats/gguf/fields.h"
#include "numeric/floats.h"
#include "tightbit/format.h"

namespace tightbit::gguf {

// How the bits of a field stand for an integer.

/// Unsigned, counting from -Origin.
template <int Bits, int Origin>
struct OffsetBinary {
  static constexpr int kBits = Bits;
  static constexpr int kMin = -Origin;
  static constexpr int kMax = (1 << Bits) - 1 - Origin;
  /// Whether every integer from kMin to kMax is there, at (bits ^ kFlip) + kMin.
  static constexpr bool kIsUniform = true;
  static constexpr uint32_t kFlip = 0;

  TB_HD static constexpr int value(uint32_t bits) { return static_cast<int>(bits) - Origin; }
};

/// Two's complement.
struct SignedByte : OffsetBinary<8, 128> {
  static constexpr uint32_t kFlip = 0x80;

  TB_HD static constexpr int value(uint32_t bits) { return static_cast<int8_t>(bits); }
};

/// A field that the format does not have.
using One = OffsetBinary<0, -1>;

enum class Offset : uint8_t { none, added, subtracted };

/// The base of a format, which adds:
///   kFormat                         `describe(name)`
///   Code, and SubScale if any       one of the types above, or a table as in iq4.h. SubScale
///                                   serves `sub_min` too
///   kOffset, if any
///   code(i), scale()                the Field of element i, and of the scale
///   min(), sub_scale(g), sub_min(g) those that it has
/// Each bit of a block must belong to exactly one field.
template <int Values, int Bytes, int Group>
struct Blocks {
  static constexpr int kValues = Values;
  static constexpr int kBytes = Bytes;
  static constexpr int kGroup = Group;
  static constexpr int kGroups = Values / Group;
  using SubScale = One;
  static constexpr Offset kOffset = Offset::none;

  TB_HD static constexpr Field min() { return {}; }
  TB_HD static constexpr Field sub_scale(int /*group*/) { return {}; }
  TB_HD static constexpr Field sub_min(int /*group*/) { return {}; }

  static constexpr Format describe(std::string_view name) {
    return {.name = name,
            .block_size = Values,
            .type_size = Bytes,
            .scale_dtype = DType::float16,
            .default_block = {1, Values},
            .has_fixed_block = true,
            .has_inline_scales = true,
            .is_weight_only = true};
  }
};

template <class F>
concept BlockFormat = requires(int index) {
  { F::kFormat } -> std::convertible_to<Format>;
  { F::Code::value(0) } -> std::same_as<int>;
  { F::code(index) } -> std::same_as<Field>;
  { F::scale() } -> std::same_as<Field>;
  { F::kOffset } -> std::convertible_to<Offset>;
};

template <class F>
inline constexpr bool kHasOffset = F::kOffset != Offset::none;
template <class F>
inline constexpr bool kHasSubScales = F::SubScale::kBits > 0;

/// The fields of one row in the standard layout. A packed order has a type with the same members,
/// which take the index of a column, a group or a block in the row.
template <BlockFormat F>
struct StandardRow {
  [[nodiscard]] TB_HD constexpr Field code(int64_t column) const {
    return F::code(static_cast<int>(column % F::kValues)).moved(column / F::kValues * F::kBytes);
  }
  [[nodiscard]] TB_HD constexpr Field sub_scale(int64_t group) const {
    return F::sub_scale(static_cast<int>(group % F::kGroups)).moved(group / F::kGroups * F::kBytes);
  }
  [[nodiscard]] TB_HD constexpr Field sub_min(int64_t group) const {
    return F::sub_min(static_cast<int>(group % F::kGroups)).moved(group / F::kGroups * F::kBytes);
  }
  [[nodiscard]] TB_HD constexpr Field scale(int64_t block) const {
    return F::scale().moved(block * F::kBytes);
  }
  [[nodiscard]] TB_HD constexpr Field min(int64_t block) const {
    return F::min().moved(block * F::kBytes);
  }
};

/// The values of one group.
struct Line {
  float step = 0.0F;
  /// Adding -0 changes no value, not even the sign of a zero.
  float offset = -0.0F;

  [[nodiscard]] TB_HD float at(float level) const { return step * level + offset; }
};

/// From the block's two floats, and the bits of the group's two integers.
template <BlockFormat F>
TB_HD Line line_of(float scale, float min, uint32_t sub_scale, uint32_t sub_min) {
  Line line{scale * static_cast<float>(F::SubScale::value(sub_scale))};
  if constexpr (kHasOffset<F>) {
    line.offset = (F::kOffset == Offset::added ? min : -min) *
                  static_cast<float>(F::SubScale::value(sub_min));
  }
  return line;
}

/// No value on the line has a larger magnitude.
template <BlockFormat F>
TB_HD float bound_of(const Line& line) {
  constexpr auto kFarthest = static_cast<float>(max_of(-F::Code::kMin, F::Code::kMax));
  return float_of(magnitude_bits(line.step)) * kFarthest + float_of(magnitude_bits(line.offset));
}

template <BlockFormat F, class Bytes, class Row = StandardRow<F>>
TB_HD Line line_at(const Bytes& bytes, int64_t group, const Row& row = {}) {
  const auto half = [&](const Field& field) {
    return Float16::widen(static_cast<uint16_t>(read(bytes, field)));
  };
  const int64_t block = group / F::kGroups;
  return line_of<F>(half(row.scale(block)), half(row.min(block)), read(bytes, row.sub_scale(group)),
                    read(bytes, row.sub_min(group)));
}

template <BlockFormat F, class Bytes, class Row = StandardRow<F>>
TB_HD float value_at(const Bytes& bytes, int64_t column, const Row& row = {}) {
  return line_at<F>(bytes, column / F::kGroup, row)
      .at(static_cast<float>(F::Code::value(read(bytes, row.code(column)))));
}

/// Copies one block of a row from one order to another.
template <BlockFormat F, class From, class FromRow, class To, class ToRow>
TB_HD void copy_block(int64_t block, const From& from, const FromRow& from_row, To&& to,
                      const ToRow& to_row) {
  write(to, to_row.scale(block), read(from, from_row.scale(block)));
  write(to, to_row.min(block), read(from, from_row.min(block)));
  for (int64_t group = block * F::kGroups; group < (block + 1) * F::kGroups; ++group) {
    write(to, to_row.sub_scale(group), read(from, from_row.sub_scale(group)));
    write(to, to_row.sub_min(group), read(from, from_row.sub_min(group)));
  }
  for (int64_t column = block * F::kValues; column < (block + 1) * F::kValues; ++column) {
    write(to, to_row.code(column), read(from, from_row.code(column)));
  }
}

}  // namespace tightbit::gguf
