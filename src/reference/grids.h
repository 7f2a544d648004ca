// One row of a quantized matrix, as lines with levels on them: value = step * level + offset.
// Both kinds of format have the same members, so that one search serves them all.
#pragma once

#include "backend/panel.h"
#include "formats/gguf/lanes.h"
#include "formats/registry.h"

namespace tightbit::reference {

using gguf::Line;

TB_HD float inverse_or_zero(float value) { return gguf::inverse_or_zero<gguf::OneLane>(value); }

/// For a format whose codes and scales are apart.
template <class F>
class ElementGrid {
 public:
  static constexpr int kBits = F::kCodeBits;
  static constexpr ScaleCoding kScaleCoding = F::kScaleCoding;
  static constexpr bool kHasSignedSteps = false;
  static constexpr float kHighest = [] {
    if constexpr (F::kIsInteger) return float{F::kMaxCode};
    return F::kQMax;
  }();
  static constexpr float kLowest = F::kIsInteger ? -kHighest - 1 : -kHighest;

  TB_HD ElementGrid(const Panel& job, int64_t row)
      : job_(job), row_(row), global_scale_(job.global_scale.at({0, row, 0}, 1.0F)) {}

  [[nodiscard]] TB_HD bool has_offset() const { return job_.zero_point.present(); }

  TB_HD static float nearest(float steps) {
    const float inside = gguf::OneLane::bounded(steps, kLowest, kHighest);
    float rounder = kRounder;
    if constexpr (std::is_same_v<F, Nf4>) {
      float found = kLowest;
      F::for_each_boundary(
          [&](float boundary, float level) { found = inside > boundary ? level : found; });
      return found;
    } else if constexpr (!F::kIsInteger) {
      using Element = typename F::Element;
      constexpr float kMinNormal = float_of(Element::kMinNormalBits);
      constexpr float kPerBinade = kRounder * power_of_two(-Element::kMantissaBits);
      const float binade = float_of(bits_of(inside) & kFloatInfinityBits);
      rounder = (binade > kMinNormal ? binade : kMinNormal) * kPerBinade;
    }
    return (inside + rounder) - rounder;
  }

  /// The line that `store` would leave.
  [[nodiscard]] TB_HD Line rounded(const Line& wanted, int64_t /*column*/) const {
    return line_of(scaling_of(wanted));
  }

  TB_HD void store(const Line& wanted, int64_t column) const {
    const Scaling scaling = scaling_of(wanted);
    const Position block{0, row_, job_.scale.block_column(column)};
    job_.scale.set(block, scaling.scale);
    if (has_offset()) job_.zero_point.set(block, scaling.zero_point);
  }

  [[nodiscard]] TB_HD Line stored(int64_t column) const {
    const Position at{0, row_, column};
    return line_of({job_.scale.at(at, 1.0F), job_.zero_point.at(at, 0)});
  }

  TB_HD void put(float level, int64_t column) const {
    constexpr int kCodes = 8 / kBits;
    const gguf::Bits place{0, static_cast<int>(column % kCodes) * kBits, kBits};
    gguf::write(element<uint8_t>(job_.codes, {0, row_, column / kCodes}), {place},
                F::encode(level, 0));
  }

 private:
  [[nodiscard]] TB_HD Scaling scaling_of(const Line& wanted) const {
    constexpr float kLargest = kScaleCoding == ScaleCoding::e4m3 ? E4m3::kMax : 0x1p120F;
    const ScalePolicy policy{
        .rule = kScaleCoding == ScaleCoding::e8m0 ? ScaleRule::ceil : ScaleRule::absmax,
        .float16_scales = job_.scale.entries.coding == ScaleCoding::float16};
    const float step = gguf::OneLane::bounded(wanted.step / global_scale_, 0.0F, kLargest);
    const float scale = finish_scale<F>(step, policy);
    if (!has_offset()) return {scale, 0};
    // The line turns about the middle of its levels.
    const float middle = wanted.at(0.5F * (kLowest + kHighest));
    const float origin = 0.5F * (kLowest + kHighest) - middle * inverse_or_zero(scale);
    return {scale, static_cast<int32_t>(nearest(origin))};
  }

  [[nodiscard]] TB_HD Line line_of(const Scaling& scaling) const {
    const float step = scaling.scale * global_scale_;
    return {step, -step * static_cast<float>(scaling.zero_point)};
  }

  const Panel& job_;
  int64_t row_;
  float global_scale_;
};

/// For one of GGUF's formats. In a block of several groups, only the integers are chosen.
template <class F>
class BlockGrid {
 public:
  static constexpr int kBits = F::Code::kBits;
  static constexpr ScaleCoding kScaleCoding = ScaleCoding::float16;
  static constexpr bool kHasSignedSteps = !gguf::kHasOffset<F>;
  static constexpr float kLowest = F::Code::kMin;
  static constexpr float kHighest = F::Code::kMax;

  TB_HD BlockGrid(const Panel& job, int64_t row)
      : bytes_{element<uint8_t>(job.codes, {0, row, 0}), job.codes.strides.column} {}

  [[nodiscard]] TB_HD static constexpr bool has_offset() { return gguf::kHasOffset<F>; }

  TB_HD static float nearest(float steps) { return Codes::nearest(steps); }

  [[nodiscard]] TB_HD Line rounded(const Line& wanted, int64_t column) const {
    const Fields fields = fields_of(wanted, column);
    return gguf::line_of<F>(fields.scale.value, fields.min.value, fields.sub_scale, fields.sub_min);
  }

  TB_HD void store(const Line& wanted, int64_t column) const {
    const Fields fields = fields_of(wanted, column);
    const Row row;
    gguf::write(bytes_, row.scale(column / F::kValues), fields.scale.bits);
    gguf::write(bytes_, row.min(column / F::kValues), fields.min.bits);
    gguf::write(bytes_, row.sub_scale(column / F::kGroup), fields.sub_scale);
    gguf::write(bytes_, row.sub_min(column / F::kGroup), fields.sub_min);
  }

  [[nodiscard]] TB_HD Line stored(int64_t column) const {
    return gguf::line_at<F>(bytes_, column / F::kGroup);
  }

  TB_HD void put(float level, int64_t column) const {
    gguf::write(bytes_, Row{}.code(column), Codes::bits_of_nearest(level));
  }

 private:
  using Row = gguf::StandardRow<F>;
  using Codes = gguf::Levels<typename F::Code, gguf::OneLane>;
  using Half = gguf::Half<gguf::OneLane>;

  struct Fields {
    Half scale;
    Half min;
    int32_t sub_scale = 0;
    int32_t sub_min = 0;
  };

  [[nodiscard]] TB_HD Half half_at(const gguf::Field& field) const {
    const auto bits = static_cast<int32_t>(gguf::read(bytes_, field));
    return {bits, gguf::OneLane::widen_fp16(bits)};
  }

  [[nodiscard]] TB_HD Fields fields_of(const Line& wanted, int64_t column) const {
    if constexpr (gguf::kHasSubScales<F>) {
      using Integers = gguf::Levels<typename F::SubScale, gguf::OneLane>;
      const Half scale = half_at(Row{}.scale(column / F::kValues));
      const Half min = half_at(Row{}.min(column / F::kValues));
      const float sub_scale = Integers::nearest(wanted.step * inverse_or_zero(scale.value));
      // The line turns about the middle of its levels.
      const float depth = scale.value * sub_scale * (0.5F * kHighest) - wanted.at(0.5F * kHighest);
      return {scale, min, Integers::bits_of_nearest(sub_scale),
              Integers::bits_of_nearest(depth * inverse_or_zero(min.value))};
    } else {
      return {Half::nearest(wanted.step), Half::nearest(wanted.offset)};
    }
  }

  gguf::StridedBytes<uint8_t> bytes_;
};

/// Calls `visitor` with the type of the format's grid, in a std::type_identity.
template <class Visitor>
void visit_grid(int format, const Visitor& visitor) {
  visit_format(format, Registry{}, [&]<class F>(F) {
    if constexpr (gguf::BlockFormat<F>) {
      visitor(std::type_identity<BlockGrid<F>>{});
    } else {
      visitor(std::type_identity<ElementGrid<F>>{});
    }
  });
}

}  // namespace tightbit::reference
