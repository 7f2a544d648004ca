// Scheme::w4a8: packed E2M1 codes to E4M3 operands, scales included.
//
// The eight magnitudes under one scale are a table of eight bytes, which a byte permutation looks
// up. Each row is scaled so that its largest products lie at the top of E4M3's range, and `pack`
// has proved that its smallest lose nothing at the bottom.
//
// - MXFP4: each halving of the scale takes one from every exponent in the table. That is exact.
// - NVFP4: the scale picks a table from shared memory. Its products have up to six significant bits
//   and E4M3 has four, so they are either rounded, or multiplied as a high and a low limb, whose
//   sum is exact.
#pragma once

#include "cuda/matmul/weights/multipliers.cuh"

namespace tightbit::cuda {

/// For each NVFP4 scale from 2^-10 to 60, its products with the eight magnitudes.
struct ProductTables {
  static constexpr int kScales = 128;
  static constexpr int kLeastExponent = -10;

  uint2 rounded[kScales];
  /// What that rounding left out.
  uint2 rest[kScales];

  TB_DEVICE void fill(int thread, int threads) {
#pragma unroll 1
    for (int index = thread; index < kScales; index += threads) {
      const float scale =
          float_of(bits_of(power_of_two(kLeastExponent)) + (index << E4m3::kDroppedBits));
      uint32_t leading[4];
      uint32_t trailing[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 exact{E2m1::decode(2 * i) * scale, E2m1::decode(2 * i + 1) * scale};
        leading[i] = ptx::encode_fp8<E4m3>(exact.x, exact.y);
        trailing[i] = ptx::encode_fp8<E4m3>(exact.x - E4m3::decode(leading[i] & 0xFFU),
                                            exact.y - E4m3::decode(leading[i] >> 8 & 0xFFU));
      }
      rounded[index] = joined(leading);
      rest[index] = joined(trailing);
    }
  }

 private:
  TB_DEVICE static uint2 joined(const uint32_t (&pairs)[4]) {
    return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
  }
};

/// Only Scheme::w4a8 has them.
struct NoTables {};
template <Scheme S>
using TablesOf = std::conditional_t<S == Scheme::w4a8, ProductTables, NoTables>;

class W4A8Decoder {
 public:
  /// A fragment is this many of the 8-bit instruction's steps.
  static constexpr int kFragmentSteps = kFragmentK / kStepBytes;
  static constexpr int kFragments = kTileK / kFragmentK;
  using Fragment = uint32_t[kFragmentSteps][4];

  /// The weight is the sum of `Limbs` operands. The smaller goes first, while the tensor cores'
  /// short accumulators still have bits for it.
  template <class F, int Limbs>
  struct Variant {
    static constexpr int kLimbs = Limbs;
  };

  TB_DEVICE W4A8Decoder(const Matmul& product, const WarpPlace& place, const ProductTables& tables)
      : product_(product) {
    const FragmentStage stage{place.channels / fragments::kTileRows, kTileK};
    codes_ = stage.lane_codes(place.row, lane_index());
    scales_ = stage.scales() + place.row / kTableGroup * stage.panel_entries(product.w) +
              place.row % kTableGroup + accumulator_row(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int normalizer = normalizer_exponent(place, half);
      // An NVFP4 scale's byte counts eighths of a binade, as the index of the tables does.
      const int zero_byte_index =
          (kNvfp4Exponent - normalizer - E4m3::kBias - ProductTables::kLeastExponent)
          << E4m3::kMantissaBits;
      origins_[half] = is_mxfp4()
                           ? normalizer + kFloatBias
                           : ptx::shared_address(&tables) + zero_byte_index * int{sizeof(uint2)};
    }
  }

  template <int MaxLimbs, class Visitor>
  TB_DEVICE void visit(const Visitor& visitor) const {
    if (is_mxfp4()) return visitor(Variant<Mxfp4, 1>{});
    if constexpr (MaxLimbs > 1) {
      if (!product_.may_round_weight) return visitor(Variant<Nvfp4, 2>{});
    }
    visitor(Variant<Nvfp4, 1>{});
  }

  /// A lane's codes and scale bytes in one fragment: a word, and one or two bytes, for each row of
  /// each step.
  struct Raw {
    uint32_t words[2 * kFragmentSteps];
    uint32_t scales[2 * kFragmentSteps][2];
  };

  template <class F, int Limbs>
  TB_DEVICE void load(Variant<F, Limbs> /*variant*/, SharedAddress stage, int fragment,
                      Raw& raw) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragmentSteps; ++i) {
#pragma unroll
      for (int block = 0; block < kStepBlocks<F>; ++block) {
        const int column = (fragment * kFragmentSteps + i / 2) * kStepBlocks<F> + block;
        raw.scales[i][block] =
            ptx::load_shared<uint8_t>(stage + scales_ + column * kTableGroup + i % 2 * 8);
      }
    }
    ptx::load_shared_words(raw.words, stage + codes_ + fragment * fragments::kTileBytes);
  }

  template <class F, int Limbs>
  TB_DEVICE void decode(Variant<F, Limbs> /*variant*/, const Raw& raw, int limb,
                        Fragment& a) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragmentSteps; ++i) {
      const int half = i % 2;
      const auto table = [&](int block) {
        return table_of(F{}, raw.scales[i][block], origins_[half], limb + 1 < Limbs);
      };
      const uint2 first = table(0);
      const uint2 last = kStepBlocks<F> == 1 ? first : table(1);
      const uint32_t word = raw.words[i];
      const uint32_t selectors = word & 0x77777777U;
      a[i / 2][half] = ptx::look_up_bytes(first.x, first.y, selectors) ^ (word & kSigns);
      a[i / 2][2 + half] =
          ptx::look_up_bytes(last.x, last.y, selectors >> 16) ^ (word << 4 & kSigns);
    }
  }

  template <int Count>
  TB_DEVICE void restore(float (&acc)[Count], const WarpPlace& place) const {
    const int shift = kFloatBias - (is_mxfp4() ? kMxfp4Exponent : kNvfp4Exponent);
    const float factors[2] = {E8m0::decode(normalizer_exponent(place, 0) + shift),
                              E8m0::decode(normalizer_exponent(place, 1) + shift)};
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= factors[i / 2 % 2];
  }

 private:
  /// The exponent that a row's normalizer gets: 6 times the largest scale must stay within 448.
  static constexpr int kMxfp4Exponent = 6;
  static constexpr int kNvfp4Exponent = 5;
  static constexpr uint32_t kSigns = 0x80808080U;
  template <class F>
  static constexpr int kStepBlocks = kStepBytes / F::kFormat.default_block.columns;

  [[nodiscard]] TB_DEVICE bool is_mxfp4() const { return product_.w.is<Mxfp4>(); }

  /// NVFP4's is that of a normal scale, so that a row of zeros too stays within the tables.
  [[nodiscard]] TB_DEVICE int normalizer_exponent(const WarpPlace& place, int half) const {
    const int64_t channel = min_of<int64_t>(
        place.first_channel + place.row + accumulator_row(2 * half), product_.n - 1);
    const int exponent =
        static_cast<int>(E8m0::encode(product_.w.normalizers[channel])) - kFloatBias;
    return is_mxfp4() ? exponent : max(exponent, 1 - E4m3::kBias);
  }

  TB_DEVICE static uint2 table_of(Mxfp4 /*format*/, uint32_t scale, uint32_t normalizer,
                                  bool /*rest*/) {
    // In E4M3: 0, 32, 64 and 96, then 128, 192, 256 and 384.
    constexpr uint2 kTop{0x6C686000U, 0x7C787470U};
    constexpr uint32_t kExponentOnes = 0x08080808U;
    const uint32_t halvings = normalizer - scale;
    // The first entry is zero, and stays so: blocks of zeros may have any scale.
    return {kTop.x - halvings * (kExponentOnes << 8), kTop.y - halvings * kExponentOnes};
  }

  TB_DEVICE static uint2 table_of(Nvfp4 /*format*/, uint32_t scale, SharedAddress origin,
                                  bool rest) {
    uint32_t words[2];
    ptx::load_shared_words(
        words, origin + scale * sizeof(uint2) + (rest ? sizeof(ProductTables::rounded) : 0));
    return {words[0], words[1]};
  }

  const Matmul& product_;
  // This lane's places in a stage.
  int codes_;
  int scales_;
  /// For each of its rows: MXFP4's normalizer as a scale byte, or where a scale byte of zero has
  /// its table.
  uint32_t origins_[2];
};

}  // namespace tightbit::cuda
