// Scheme::w4a4: row-major NVFP4 with swizzled scales, to scaled bfloat16 operands.
//
// `ldmatrix` gives lane q of a quad the word with columns 8q to 8q + 7 of each 32. Its nibbles j
// and j + 4 are the cheapest pair to decode, and the MMA takes that pair for columns 8j + 2q and
// the next. x is widened for each call anyway, and is put in the same order then.
#pragma once

#include "cuda/matmul/weights/multipliers.cuh"

namespace tightbit::cuda {

/// Nibbles j and j + 4 of a word of E2M1 codes, Nibbles::kE2m1Factor times too small.
TB_DEVICE uint32_t spread_e2m1_pair(uint32_t word, int j) {
  using Bits = Nibbles<BFloat16>;
  // One copy of the code goes where its magnitude belongs, and one where its sign does.
  constexpr uint32_t kCopies = 1U << Bits::kE2m1Shift | 1U << 12;
  const int at = j % 2 * 4;
  return ((word >> (j / 2 * 8) & 0xFU * kBothHalves << at) * (kCopies >> at)) & Bits::kE2m1Mask;
}

template <int StageK>
class W4A4Decoder {
 public:
  struct Variant {};
  /// A word for each 32 columns of a lane's two rows, and those rows' four scales.
  struct Raw {
    uint32_t words[4];
    uint32_t scales[2];
  };

  W4A4Decoder() = default;
  TB_DEVICE W4A4Decoder(const Matmul& /*product*/, const WarpPlace& place) {
    const SwizzledStage stage{place.channels, StageK};
    const int row = place.first_channel % kSwizzleRows + place.row + accumulator_row(0);
    codes_ = place.row * kPitch + swizzled<kPitch>(lane_index() % 16, lane_index() / 16);
    scales_ = stage.scales() + row / kSwizzleRows * stage.group_bytes() +
              (row % 32 * 4 + row / 32 % 4) * kSwizzleColumns;
    selector_ = 0x40 + lane_index() / 2 % 2 * 0x11;
  }

  template <class Visitor>
  TB_DEVICE static void visit(const Visitor& visitor) {
    visitor(Variant{});
  }

  [[nodiscard]] TB_DEVICE Raw load(Variant /*variant*/, SharedAddress stage, int part) const {
    constexpr int kEightRows = 8 * 4 * kSwizzleColumns;
    const SharedAddress scales = stage + scales_ + part * SwizzledStage::kFragmentScaleBytes;
    Raw raw{.scales = {ptx::load_shared<uint32_t>(scales),
                       ptx::load_shared<uint32_t>(scales + kEightRows)}};
    ptx::ldmatrix(raw.words, stage + (codes_ ^ part * kFragmentK / 2));
    return raw;
  }

  TB_DEVICE void decode(Variant /*variant*/, const Raw& raw, int /*next_fragment*/,
                        uint32_t (&a)[kSteps][4]) const {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const uint32_t codes = __byte_perm(raw.scales[0], raw.scales[1], selector_ + piece * 0x22);
      const float2 scales = ptx::widen_pair<Float16>(decode_pair<Fp8E4m3, Float16>(codes, 0));
      const auto multipliers =
          Multipliers<BFloat16, ScaleCoding::e4m3>::of({scales.x * kFactor, scales.y * kFactor});
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        a[2 * piece + i / 4][i % 4] =
            multipliers.times(spread_e2m1_pair(raw.words[2 * piece + i % 2], i / 2), i % 2);
      }
    }
  }

  template <int Count>
  TB_DEVICE static void restore(float (&acc)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= Nibbles<BFloat16>::kE2m1Factor / kFactor;
  }

 private:
  static constexpr int kPitch = StageK / 2;
  /// It takes the largest scale to the top of bfloat16's range.
  static constexpr float kFactor = 0x1p118F;

  int codes_;
  int scales_;
  /// Picks the first of this lane's two scales, in both rows.
  uint32_t selector_;
};

}  // namespace tightbit::cuda
