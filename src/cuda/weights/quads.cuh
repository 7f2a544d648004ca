// Source::quads: packed MXFP4 to E4M3 operands, scales included, exactly.
//
// A row's unit becomes 64, where E2M1's 6 still fits. The eight magnitudes under one scale are a
// table of eight bytes, which a byte permutation looks up. Each halving of the scale takes one from
// every exponent in the table, and `pack` has proved that none falls below the normal range.
#pragma once

#include "cuda/weights/multipliers.cuh"

namespace tightbit::cuda {

template <int Depth>
class QuadDecoder {
 public:
  /// A slice is this many of the 8-bit instruction's steps.
  static constexpr int kSliceSteps = kSliceColumns / kStepBytes;

  TB_DEVICE QuadDecoder(const Matmul& product, const WarpPlace& place) {
    const FragmentStage stage{place.channels / fragments::kUnitRows, Depth};
    codes_ = stage.lane_codes(place.row, lane_index());
    scales_ = stage.scales() + place.row / kTableGroup * (Depth / Mxfp4::kBlock * kTableGroup) +
              place.row % kTableGroup + sum_row(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t channel =
          min_of<int64_t>(place.first_channel + place.row + sum_row(2 * half), product.n - 1);
      unit_codes_[half] = E8m0::encode(product.w.units[channel]);
    }
  }

  /// Decodes a whole stage.
  TB_DEVICE void decode(SharedAddress stage, uint32_t (&a)[Depth / kStepBytes][4]) const {
#pragma unroll
    for (int slice = 0; slice < Depth / kSliceColumns; ++slice) {
      const uint4 loaded = ptx::load_shared<uint4>(stage + codes_ + slice * fragments::kUnitBytes);
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 2 * kSliceSteps; ++i) {
        const int step = slice * kSliceSteps + i / 2;
        const int half = i % 2;
        const uint32_t halvings =
            unit_codes_[half] -
            ptx::load_shared<uint8_t>(stage + scales_ + step * kTableGroup + half * 8);
        // The first entry is zero, and stays so: blocks of zeros may have any scale.
        const uint32_t low = kLowTable - halvings * (kExponentOnes << 8);
        const uint32_t high = kHighTable - halvings * kExponentOnes;
        const uint32_t selectors = words[i] & 0x77777777U;
        a[step][half] = ptx::look_up_bytes(low, high, selectors) | (words[i] & kSigns);
        a[step][2 + half] =
            ptx::look_up_bytes(low, high, selectors >> 16) | (words[i] << 4 & kSigns);
      }
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&sums)[Count]) const {
    const float factors[2] = {E8m0::decode(unit_codes_[0]) / kUnit,
                              E8m0::decode(unit_codes_[1]) / kUnit};
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= factors[i / 2 % 2];
  }

 private:
  static constexpr float kUnit = 64.0F;
  /// In E4M3: 0, 32, 64 and 96, then 128, 192, 256 and 384.
  static constexpr uint32_t kLowTable = 0x6C686000U;
  static constexpr uint32_t kHighTable = 0x7C787470U;
  static constexpr uint32_t kExponentOnes = 0x08080808U;
  static constexpr uint32_t kSigns = 0x80808080U;

  // This lane's places in a stage.
  int codes_;
  int scales_;
  uint32_t unit_codes_[2];
};

}  // namespace tightbit::cuda
