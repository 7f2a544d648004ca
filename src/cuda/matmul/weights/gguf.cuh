// Scheme::gguf: packed GGUF blocks (formats/gguf/tile_order.h) to scaled 16-bit operands.
//
// A code's bits are masked where they lie in their byte, and one multiply-add makes the exact level
// of them. A second applies the group's line. Without an offset, a third adds what rounding left
// over of the step, so that the value is rounded once. With one, levels count from the middle of
// their range, where the rounding of the step and of the offset costs least.
#pragma once

#include "cuda/matmul/weights/multipliers.cuh"

namespace tightbit::cuda {

/// One thread's codes in a packed tile.
template <class F>
class TileCodes {
 public:
  using PackedTile = gguf::PackedTile<F>;
  static constexpr int kCentre = 1 << (PackedTile::kBits - 1);
  static_assert(gguf::kHasOffset<F> || !F::Code::kIsUniform || F::Code::kMin == -kCentre);

  /// bfloat16 counts its low byte in steps of 2^-133, and its largest multiplier is 2^127.
  template <class Half>
  static constexpr float kLevelFactor = std::is_same_v<Half, BFloat16> ? 0x1p-6F : 1.0F;

  TB_DEVICE TileCodes(SharedAddress tile, int thread) {
    ptx::load_shared_words(main_, tile + thread * sizeof(main_));
    if constexpr (PackedTile::kExtraBits > 0)
      ptx::load_shared_words(extra_, tile + PackedTile::kExtraStart + thread * sizeof(extra_));
  }

  /// The same from global memory.
  TB_DEVICE TileCodes(const uint8_t* tile, int thread) {
    const auto* words = reinterpret_cast<const uint32_t*>(tile);
#pragma unroll
    for (int i = 0; i < PackedTile::kMainBits; ++i)
      main_[i] = words[thread * PackedTile::kMainBits + i];
#pragma unroll
    for (int i = 0; i < PackedTile::kExtraBits; ++i)
      extra_[i] = words[PackedTile::kExtraStart / 4 + thread * PackedTile::kExtraBits + i];
  }

  /// The two levels of a register, counted from the middle, times kLevelFactor.
  template <class Half>
  [[nodiscard]] TB_DEVICE uint32_t levels(int index) const {
    constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>;
    constexpr uint32_t kCounters = kIsFloat16 ? Nibbles<Half>::kCounters : 0;
    const auto [bits, lowest, centre] = isolate(index, kCounters);
    const float place = float_of(bits_of(1.0F) - (lowest << kFloatMantissaBits));
    const float first = kIsFloat16 ? 0x1p10F * place : 0.0F;
    return ptx::multiply_add_pairs<Half>(
        bits, Half::narrow(kIsFloat16 ? place : 0x1p127F * place) * kBothHalves,
        Half::narrow(-(first + centre) * kLevelFactor<Half>) * kBothHalves);
  }

 private:
  /// Two unsigned numbers whose lowest bit is at `lowest`.
  struct Isolated {
    uint32_t bits;
    int lowest;
    int centre;
  };

  TB_DEVICE static constexpr uint32_t mask(int count, int lowest) {
    return ((1U << count) - 1) * kBothHalves << lowest;
  }

  [[nodiscard]] TB_DEVICE Isolated isolate(int index, uint32_t counters) const {
    const int place = PackedTile::main_place(index);
    const uint32_t word = main_[place / 16];
    if constexpr (!F::Code::kIsUniform) {
      constexpr uint32_t kSigns = 0x80 * kBothHalves;
      const uint32_t both =
          __byte_perm(look_up_levels<typename F::Code>(word),
                      look_up_levels<typename F::Code>(word >> 16), index % 4 * 0x101 + 0x400);
      return {ptx::mask_and_flip(both, mask(8, 0), counters | kSigns), 0, 128};
    } else {
      const int at = place % 8;
      const uint32_t bits =
          ptx::mask_and_flip(word >> (place % 16 - at), mask(PackedTile::kMainBits, at),
                             counters | F::Code::kFlip * kBothHalves);
      if constexpr (PackedTile::kExtraBits == 0) return {bits, at, kCentre};
      const int to = PackedTile::extra_is_high(index) ? at + PackedTile::kMainBits
                                                      : at - PackedTile::kExtraBits;
      const int from = PackedTile::extra_place(index) % 16;
      const uint32_t extra = extra_[PackedTile::extra_place(index) / 16];
      const uint32_t moved = from >= to ? extra >> (from - to) : extra << (to - from);
      return {ptx::mask_and_set(moved, mask(PackedTile::kExtraBits, to), bits), min(at, to),
              kCentre};
    }
  }

  uint32_t main_[PackedTile::kMainBits];
  uint32_t extra_[max_of(PackedTile::kExtraBits, 1)];
};

template <class Half, int StageK>
class GgufDecoder {
 public:
  GgufDecoder() = default;
  TB_DEVICE GgufDecoder(const Matmul& product, const WarpPlace& place)
      : format_(product.w.format),
        panels_(place.channels / gguf::kTileRows),
        panel_(place.row / gguf::kTileRows),
        warp_row_(place.row % gguf::kTileRows) {
    if constexpr (kIsFloat16)
      factors_ = RowFactors(product.w.normalizers, product.n, place, kFloat16Normalizer);
  }

  template <class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    visit_gguf(format_, visitor);
  }

  /// What defines the line of one row in one group, as it is stored.
  struct RawLine {
    uint32_t floats;
    uint32_t sub_scale;
    uint32_t sub_min;
  };

  /// The lanes of a quad share two rows. Each has the line of one row in every second group.
  template <class F>
  struct Raw {
    TileCodes<F> codes;
    RawLine lines[gguf::PackedTile<F>::kGroups / 2];
  };

  template <class F>
  [[nodiscard]] TB_DEVICE Raw<F> load(F /*variant*/, SharedAddress stage, int part) const {
    using PackedTile = gguf::PackedTile<F>;
    using Floats = std::conditional_t<gguf::kHasOffset<F>, uint32_t, uint16_t>;
    constexpr gguf::TileSizes kSizes = PackedTile::kSizes;
    const GgufStage layout{kSizes, panels_, StageK};
    const SharedAddress tile = stage + layout.tiles(panel_) + part * kSizes.tile_bytes;
    const int row = warp_row_ + accumulator_row(0) + 8 * (lane_index() % 2);
    const SharedAddress floats = stage + layout.header(panel_) + row * PackedTile::kFloatsBytes;
    Raw<F> raw{{tile, warp_row_ / kWarpRows * kWarpSize + lane_index()}};
#pragma unroll
    for (int first = 0; first < PackedTile::kGroups; first += 2) {
      const SharedAddress entry = tile + PackedTile::entry(row, first + lane_index() / 2 % 2);
      RawLine& line = raw.lines[first / 2];
      line.floats = ptx::load_shared<Floats>(gguf::kHasSubScales<F> ? floats : entry);
      if constexpr (gguf::kHasSubScales<F>) {
        line.sub_scale = ptx::load_shared<uint8_t>(entry);
        if constexpr (gguf::kHasOffset<F> && !PackedTile::kSharesByte)
          line.sub_min = ptx::load_shared<uint8_t>(entry + 1);
      }
    }
    return raw;
  }

  template <class F>
  TB_DEVICE void decode(F /*variant*/, const Raw<F>& raw, int /*next_fragment*/,
                        uint32_t (&a)[kSteps][4]) const {
    using PackedTile = gguf::PackedTile<F>;
#pragma unroll
    for (int first = 0; first < PackedTile::kGroups; first += 2) {
      const uint32_t own = line<F>(raw.lines[first / 2]);
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) {
        constexpr int kGroupRegisters = gguf::kTileRegisters / PackedTile::kGroups;
        const uint32_t shared = from_quad(own, lane);
#pragma unroll
        for (int i = lane % 2; i < kGroupRegisters; i += 2) {
          const int index = (first + lane / 2) * kGroupRegisters + i;
          a[index / 4][index % 4] = apply<F>(shared, raw.codes.template levels<Half>(index));
        }
      }
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&acc)[Count]) const {
    if constexpr (kIsFloat16) factors_.restore(acc, 1.0F);
  }

 private:
  static constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>;

  /// A pair: the step, and then the value at the middle, or else the rest of the step.
  template <class F>
  [[nodiscard]] TB_DEVICE uint32_t line(RawLine raw) const {
    const float2 block = ptx::widen_pair<Float16>(raw.floats);
    if constexpr (gguf::kHasSubScales<F> && gguf::kHasOffset<F>) {
      if constexpr (gguf::PackedTile<F>::kSharesByte)
        raw = {raw.floats, raw.sub_scale & 0xF, raw.sub_scale >> 4};
    }
    const float factor = kIsFloat16 ? factors_.of_row(lane_index() % 2) : 1.0F;
    const gguf::Line exact =
        gguf::line_of<F>(block.x * factor, block.y * factor, raw.sub_scale, raw.sub_min);
    const float step = exact.step * (1.0F / TileCodes<F>::template kLevelFactor<Half>);
    if constexpr (gguf::kHasOffset<F>)
      return ptx::narrow_pair<Half>(step, fmaf(exact.step, TileCodes<F>::kCentre, exact.offset));
    // Cutting the step short leaves a rest that is as good as rounding's, and is cheaper.
    constexpr uint32_t kCutBits = kFloatMantissaBits - Nibbles<Half>::kMantissaBits;
    const float leading = float_of(bits_of(step) >> kCutBits << kCutBits);
    return ptx::narrow_pair<Half>(leading, step - leading);
  }

  template <class F>
  TB_DEVICE static uint32_t apply(uint32_t line, uint32_t levels) {
    const uint32_t step = ptx::repeat_half(line, 0);
    const uint32_t second = ptx::repeat_half(line, 1);
    if constexpr (gguf::kHasOffset<F>) return ptx::multiply_add_pairs<Half>(levels, step, second);
    if constexpr (kIsFloat16 && !gguf::kHasSubScales<F>)
      return ptx::multiply_pairs<Half>(levels, step);
    return ptx::multiply_add_pairs<Half>(levels, step, ptx::multiply_pairs<Half>(levels, second));
  }

  int format_;
  int panels_;
  int panel_;
  /// Within its panel.
  int warp_row_;
  RowFactors factors_;
};

}  // namespace tightbit::cuda
