// Source::pairs: packed 4-bit codes to scaled 16-bit operands. One load fetches a lane's share of a
// slice. A word of E2M1 then takes 8 integer operations and 4 products, and one of INT4 takes 7
// and 8.
#pragma once

#include "cuda/weights/multipliers.cuh"

namespace tightbit::cuda {

/// The four registers in a word of Fragments::e2m1_pairs, each Nibbles::kE2m1Factor times too
/// small.
template <class Half>
TB_DEVICE void spread_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kMask = Nibbles<BFloat16>::kE2m1Mask;
  // After the rotation the last pair has bits 0, 1, 3 and 4. This sends them to 7, 8, 15 and 6, and
  // its partial products do not overlap.
  constexpr uint32_t kLeftOver = 0x1BU * kBothHalves;
  constexpr uint32_t kGather = 1U << 7 | 1U << 12 | 1U << 2;
  const uint32_t rotated = __funnelshift_l(word, word, 6);
  pairs[0] = word & kMask;
  pairs[1] = (word << 3) & kMask;
  pairs[2] = rotated & kMask;
  pairs[3] = ((rotated & kLeftOver) * kGather) & kMask;
  if constexpr (std::is_same_v<Half, Float16>) {
    constexpr uint32_t kAndShifted =
        1U + (1U << (Nibbles<Float16>::kE2m1Shift - Nibbles<BFloat16>::kE2m1Shift));
#pragma unroll
    for (uint32_t& pair : pairs) pair = (pair * kAndShifted) & Nibbles<Float16>::kE2m1Mask;
  }
}

template <class Half, int Depth>
class PairDecoder {
 public:
  /// `Steps` matrix instructions share a scale.
  template <ScaleCoding Coding, int Steps>
  struct Variant {};

  PairDecoder() = default;
  TB_DEVICE PairDecoder(const Matmul& product, const WarpPlace& place)
      : coding_(product.w.block_scale.entries.coding),
        block_(static_cast<int>(product.w.block_scale.block_columns)),
        has_zero_points_(product.w.zero_point.present()) {
    const FragmentStage stage{place.channels / fragments::kUnitRows, Depth};
    slice_bytes_ = stage.codes(1);
    codes_ = (place.row / kWarpRows * kWarpSize + lane_index()) * int{sizeof(uint4)};
    // A lane reads the column of one of the slice's blocks.
    const int columns = static_cast<int>(product.w.block_scale.block_column(kSliceColumns));
    const int entry = place.row / kTableGroup * stage.panel_entries(product.w) +
                      (lane_index() & max(columns - 1, 0)) * kTableGroup + place.row % kTableGroup +
                      sum_row(0);
    slice_entries_ = columns * kTableGroup;
    scales_ = stage.scales() + entry * product.w.block_scale.entries.bytes();
    zero_points_ = stage.zero_points() + entry;

    // E2M1 codes are far too small, so their multipliers go to the top of the type's range.
    constexpr bool kIsFloat16 = Nibbles<Half>::kIsFloat16;
    const bool is_e2m1 = coding_ >= ScaleCoding::e4m3;
    factors_ = RowFactors(is_e2m1 || kIsFloat16 ? product.w.units : nullptr, product.n, place,
                          is_e2m1 ? Nibbles<Half>::kE2m1Factor : 2 * kFloat16Unit,
                          kIsFloat16 ? 0.0F : 1.0F);
  }

  template <class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    using enum ScaleCoding;
    if (coding_ == e4m3) return visitor(Variant<e4m3, 1>{});
    if (coding_ == e8m0) return visitor(Variant<e8m0, 2>{});
    if (block_ < kSliceColumns) {
      return coding_ == float16 ? visitor(Variant<float16, 2>{}) : visitor(Variant<bfloat16, 2>{});
    }
    return coding_ == float16 ? visitor(Variant<float16, kSteps>{})
                              : visitor(Variant<bfloat16, kSteps>{});
  }

  template <ScaleCoding Coding, int Steps>
  TB_DEVICE void decode(Variant<Coding, Steps> /*variant*/, SharedAddress stage, int part,
                        int /*next_slice*/, uint32_t (&a)[kSteps][4]) const {
    constexpr bool kIsE2m1 = Coding >= ScaleCoding::e4m3;
    using Scale = std::conditional_t<kIsE2m1, uint8_t, uint16_t>;
    const int entries = part * (Steps == kSteps ? slice_entries_ : kSteps / Steps * kTableGroup);
    const uint4 loaded = ptx::load_shared<uint4>(stage + codes_ + part * slice_bytes_);
    const uint32_t words[kSteps] = {loaded.x, loaded.y, loaded.z, loaded.w};

    const SharedAddress scales = stage + scales_ + entries * sizeof(Scale);
    const auto own = Multipliers<Half, Coding>::of(factors_.apply(widen_scales<Coding>(
        ptx::load_shared<Scale>(scales), ptx::load_shared<Scale>(scales + 8 * sizeof(Scale)))));
    uint32_t own_origins = Nibbles<Half>::kCounters + kNibbleOrigin * kBothHalves;
    if (!kIsE2m1 && has_zero_points_) {
      const SharedAddress zero_points = stage + zero_points_ + entries;
      own_origins = Nibbles<Half>::kCounters + ptx::load_shared<uint8_t>(zero_points) +
                    (ptx::load_shared<uint8_t>(zero_points + 8) << 16);
    }

#pragma unroll
    for (int block = 0; block < kSteps / Steps; ++block) {
      const auto multipliers = Steps == kSteps ? own : own.of_lane(block);
      const uint32_t origins =
          kIsE2m1 || Steps == kSteps ? own_origins : from_quad(own_origins, block);
#pragma unroll
      for (int step = block * Steps; step < (block + 1) * Steps; ++step) {
        if constexpr (kIsE2m1) spread_e2m1<Half>(words[step], a[step]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (!kIsE2m1) {
            a[step][i] = ptx::subtract_pairs<Half>(count_nibbles<Half>(words[step] >> (4 * i)),
                                                   ptx::repeat_half(origins, i % 2));
          }
          a[step][i] = multipliers.times(a[step][i], i % 2);
        }
      }
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&sums)[Count]) const {
    factors_.restore(sums, coding_ >= ScaleCoding::e4m3 ? Nibbles<Half>::kE2m1Factor : 1.0F);
  }

 private:
  ScaleCoding coding_;
  int block_;
  bool has_zero_points_;
  int slice_bytes_;
  int slice_entries_;
  // This lane's places in a stage.
  int codes_;
  int scales_;
  int zero_points_;
  RowFactors factors_;
};

}  // namespace tightbit::cuda
